"""Calls HealthCheck with grpcio, about once a millisecond, and times the answers.

`start ADDRESS` begins. `stop` answers with the milliseconds of each call.
"""

import gc
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

try:
    import grpc
except ImportError:
    print("skip this Python has no grpcio")
    sys.exit()

SUCCESS = b"\x08\x01"  # Field 1 is true.


def probe(address: str, connected: threading.Event, stop: threading.Event) -> list[float]:
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        check: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        check = channel.unary_unary("/cedanagpu.CedanaGPU/HealthCheck")
        try:
            check(b"", timeout=10)
        finally:
            connected.set()
        millis: list[float] = []
        while not millis or not stop.wait(0.001):
            start = time.perf_counter()
            answer = check(b"", timeout=10)
            millis.append((time.perf_counter() - start) * 1000)
            if not answer.startswith(SUCCESS):
                raise ValueError(f"HealthCheck answered {answer!r}")
        return millis


def main() -> None:
    gc.disable()  # Its pauses would count against the server.
    stop = threading.Event()
    probing: Future[list[float]] = Future()
    with ThreadPoolExecutor(1) as thread:
        print("ok", flush=True)
        for line in sys.stdin:
            request, *arguments = line.rstrip("\n").split("\t")
            if request == "start":
                connected, stop = threading.Event(), threading.Event()
                probing = thread.submit(probe, arguments[0], connected, stop)
                connected.wait()
                print("ok", flush=True)
            else:
                stop.set()
                print("ok", ",".join(map(str, probing.result())), flush=True)
        stop.set()


if __name__ == "__main__":
    main()
