package io.ctxpool.bench;

import static java.nio.charset.StandardCharsets.US_ASCII;

import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.time.Duration;
import java.util.regex.Pattern;

/** A proxy on loopback that delays each HTTP/1 request, and not its data. */
final class SlowLink implements AutoCloseable {
  private static final Pattern REQUEST = Pattern.compile("(GET|PUT|POST|HEAD|DELETE) /");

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
      inBackground(() -> pump(client, upstream));
      inBackground(() -> pump(upstream, client));
    }
  }

  private void pump(SocketChannel from, SocketChannel to) throws Exception {
    try (from;
        to) {
      ByteBuffer piece = ByteBuffer.allocateDirect(256 << 10);
      while (from.read(piece.clear()) >= 0) {
        if (startsRequest(piece.flip())) {
          Thread.sleep(delay.toMillis());
        }
        to.write(piece);
      }
    }
  }

  /** A client waits for each reply, so a request's first line comes at the front of a read. */
  private static boolean startsRequest(ByteBuffer piece) {
    String front = US_ASCII.decode(piece.slice(0, Math.min(8, piece.limit()))).toString();
    return REQUEST.matcher(front).lookingAt();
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
