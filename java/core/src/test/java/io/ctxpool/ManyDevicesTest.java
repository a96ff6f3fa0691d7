package io.ctxpool;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.List;
import java.util.Random;
import org.junit.jupiter.api.Test;

/** Distribution, the distributed product and peer access. */
final class ManyDevicesTest extends RuntimeFixture {
  private final Random random = new Random(5);

  private static GpuRuntime.Builder partitions() {
    return oneDevice().partitions(32, 100);
  }

  private static long[] counts(List<Splitter.Share> shares) {
    long next = 0;
    for (Splitter.Share share : shares) {
      assertEquals(next, share.start());
      next += share.count();
    }
    return shares.stream().mapToLong(Splitter.Share::count).toArray();
  }

  /** Small integers, so that every order of summing gives the same answer. */
  private float[] integers(int count) {
    float[] values = new float[count];
    for (int at = 0; at < count; at++) {
      values[at] = (float) (random.nextInt(7) - 3);
    }
    return values;
  }

  private static float[] product(float[] a, float[] b, int m, int k, int n) {
    float[] c = new float[m * n];
    for (int row = 0; row < m; row++) {
      for (int depth = 0; depth < k; depth++) {
        for (int column = 0; column < n; column++) {
          c[row * n + column] += a[row * k + depth] * b[depth * n + column];
        }
      }
    }
    return c;
  }

  private void assertMultiplies(Coordinator coordinator, int m, int k, int n) {
    float[] a = integers(m * k);
    float[] b = integers(k * n);
    // A tolerance of 0 lets -0 equal 0.
    assertArrayEquals(
        product(a, b, m, k, n), coordinator.distributedMatrixMultiply(a, b, m, k, n), 0f);
  }

  @Test
  void arraysOfAnyShapeAreMultiplied() {
    Coordinator coordinator = open(partitions()).coordinator();
    int[][] shapes = {{37, 19, 23}, {1, 5, 3}, {0, 4, 4}, {4, 0, 4}, {4, 4, 0}, {4200, 2100, 2}};
    for (int[] shape : shapes) {
      assertMultiplies(coordinator, shape[0], shape[1], shape[2]);
    }
    assertTrue(coordinator.deviceStats().stream().allMatch(stats -> stats.flops() > 0));
    double[] fine = {Math.nextUp(1.0), 2};
    assertArrayEquals(fine, coordinator.distributedMatrixMultiply(fine, new double[] {1}, 2, 1, 1));
  }

  @Test
  void operandsLargerThanTheDevicesMemoryAreStreamed() {
    assertMultiplies(open(partitions().memoryLimit(64 << 10)).coordinator(), 301, 203, 251);
  }

  @Test
  void pinnedAndDeviceBuffersAreMultiplied() {
    GpuRuntime split = open(partitions());
    float[] a = integers(50 * 30);
    float[] b = integers(30 * 20);
    float[] c = new float[50 * 20];
    try (PinnedBuffer left = split.device(0).allocatePinned(4L * a.length);
        PinnedBuffer right = split.device(0).allocatePinned(4L * b.length);
        PinnedBuffer result = split.device(0).allocatePinned(4L * c.length)) {
      left.asByteBuffer().asFloatBuffer().put(a);
      right.asByteBuffer().asFloatBuffer().put(b);
      split.coordinator().distributedMatrixMultiply(DType.F32, left, right, result, 50, 30, 20);
      result.asByteBuffer().asFloatBuffer().get(c);
      assertArrayEquals(product(a, b, 50, 30, 20), c, 0f);
    }
    try (Lease ctx = split.limitedPool(1, 1).acquire(0)) {
      DeviceBuffer left = split.allocate("a", 0, DType.F32, 30, 50);
      DeviceBuffer right = split.allocate("b", 0, DType.F32, 50, 30);
      DeviceBuffer result = split.allocate("c", 0, DType.F32, 30, 30);
      ctx.upload(left, a);
      ctx.upload(right, a);
      split.coordinator().distributedMatrixMultiply(left, right, result);
      float[] square = new float[30 * 30];
      ctx.download(result, square);
      assertArrayEquals(product(a, a, 30, 50, 30), square, 0f);
    }
  }

  @Test
  void badDimensionsAndRatiosAreRefusedBeforeAnyWork() {
    GpuRuntime split = open(partitions());
    Coordinator coordinator = split.coordinator();
    float[] six = new float[6];
    float[] none = {};
    Class<IllegalArgumentException> refused = IllegalArgumentException.class;
    assertFails(
        refused,
        () -> coordinator.distributedMatrixMultiply(six, six, 2, 2, 3),
        "a has 6",
        "need 4");
    assertFails(
        refused,
        () -> coordinator.distributedMatrixMultiply(six, six, 2, 3, 3),
        "b has 6",
        "need 9");
    assertFails(
        refused, () -> coordinator.distributedMatrixMultiply(six, six, -2, -3, -2), "negative");
    assertFails(
        refused,
        () -> coordinator.distributedMatrixMultiply(none, none, 65536, 0, 65536),
        "too large");
    assertFails(refused, () -> coordinator.setDistribution(Distribution.manual(1, -1)), "negative");
    assertFails(
        refused, () -> coordinator.setDistribution(Distribution.manual(1, Double.NaN)), "NaN");
    assertFails(refused, () -> coordinator.setDistribution(Distribution.manual(0, 0)), "all zero");
    assertFails(
        refused, () -> coordinator.setDistribution(Distribution.manual(1)), "1 ratios for 2");
    assertFails(refused, () -> coordinator.splitter(Distribution.equal()).split(-1), "negative");
    assertEquals(0, Faults.openedDevices(split.handle).length);
  }

  @Test
  void eachDistributionSharesOutARange() {
    Coordinator coordinator = open(partitions().memoryLimit(MIB)).coordinator();
    assertArrayEquals(
        new long[] {67, 66}, counts(coordinator.splitter(Distribution.equal()).split(133)));
    assertArrayEquals(
        new long[] {5, 5}, counts(coordinator.splitter(Distribution.memoryBased()).split(10)));
    assertArrayEquals(
        new long[] {9, 1}, counts(coordinator.splitter(Distribution.manual(9, 1)).split(10)));
    Splitter bySize = coordinator.splitter(Distribution.computeBased());
    assertArrayEquals(new long[] {32, 100}, counts(bySize.split(132)));
    assertArrayEquals(new long[] {976, 1024}, counts(bySize.split(2000, 1024)));
    assertFails(OutOfDeviceMemoryException.class, () -> bySize.split(2049, 1024), "do not fit");

    Splitter adaptive = coordinator.splitter(Distribution.adaptive());
    adaptive.record(0, 300, Duration.ofSeconds(1));
    adaptive.record(1, 200, Duration.ofSeconds(2));
    assertArrayEquals(new double[] {300, 100}, adaptive.throughputs());
    assertArrayEquals(new long[] {75, 25}, counts(adaptive.split(100)));
  }

  @Test
  void peerAccessFollowsTheTopologyAndItsGrants() {
    GpuRuntime cards = open(hostDevices(3).set("hostPeers", "0-1"));
    assertEquals(PeerAccess.UNSUPPORTED, cards.peerAccess(0, 2));
    assertFails(GpuException.class, () -> cards.enablePeerAccess(0, 2), "no path");
    assertFails(IllegalArgumentException.class, () -> cards.peerAccess(0, 3), "no device 3");
    cards.enablePeerAccess(0, 1);
    assertEquals(PeerAccess.ENABLED, cards.peerAccess(0, 1));
    assertEquals(PeerAccess.DISABLED, cards.peerAccess(1, 0));
    assertEquals(PeerAccess.DISABLED, cards.contextPeerAccess(0, 1));
    cards.disablePeerAccess(0, 1);
    assertEquals(PeerAccess.DISABLED, cards.peerAccess(0, 1));
    assertEquals(PeerAccess.ENABLED, open(partitions()).peerAccess(0, 1));
  }
}
