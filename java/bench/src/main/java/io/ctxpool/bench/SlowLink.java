package io.ctxpool.bench;

import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.time.Duration;
import java.util.concurrent.atomic.AtomicBoolean;

/** A proxy on loopback that delays each HTTP/1 request, and not its data. */
final class SlowLink implements AutoCloseable {
  private final ServerSocketChannel listener = ServerSocketChannel.open();
  private final InetSocketAddress server;
  private final Duration delay;

  SlowLink(int serverPort, Duration delay) throws IOException {
    this.server = new InetSocketAddress(InetAddress.getLoopbackAddress(), serverPort);
    this.delay = delay;
    listener.bind(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0), 1024);
    inBackground(this::accept);
  }

  int port() {
    return listener.socket().getLocalPort();
  }

  @Override
  public void close() throws IOException {
    listener.close();
  }

  private void accept() throws IOException {
    while (listener.isOpen()) {
      SocketChannel client = listener.accept();
      SocketChannel upstream = SocketChannel.open(server);
      client.socket().setTcpNoDelay(true);
      upstream.socket().setTcpNoDelay(true);
      // Whatever a client sends after a reply begins its next request.
      AtomicBoolean answered = new AtomicBoolean(true);
      Timing.Work wait = () -> Thread.sleep(answered.getAndSet(false) ? delay.toMillis() : 0);
      inBackground(() -> pump(client, upstream, wait));
      inBackground(() -> pump(upstream, client, () -> answered.set(true)));
    }
  }

  private static void pump(SocketChannel from, SocketChannel to, Timing.Work beforeEach)
      throws Exception {
    try (from;
        to) {
      ByteBuffer piece = ByteBuffer.allocateDirect(256 << 10);
      while (from.read(piece.clear()) >= 0) {
        beforeEach.run();
        to.write(piece.flip());
      }
    }
  }

  private static void inBackground(Timing.Work work) {
    Runnable untilClosed =
        () -> {
          try {
            work.run();
          } catch (Exception closed) {
            // Either side ends a connection by closing it, and a client reports any other failure.
          }
        };
    Thread thread = new Thread(untilClosed);
    thread.setDaemon(true);
    thread.start();
  }
}
