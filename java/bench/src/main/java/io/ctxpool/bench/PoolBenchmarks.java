package io.ctxpool.bench;

import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import io.ctxpool.Context;
import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.Device;
import java.lang.reflect.Proxy;
import java.sql.Connection;
import java.sql.SQLException;
import javax.sql.DataSource;
import org.apache.commons.dbcp2.DelegatingConnection;
import org.apache.commons.pool2.BasePooledObjectFactory;
import org.apache.commons.pool2.PooledObject;
import org.apache.commons.pool2.impl.DefaultPooledObject;
import org.apache.commons.pool2.impl.GenericObjectPool;
import org.apache.commons.pool2.impl.GenericObjectPoolConfig;
import org.openjdk.jmh.annotations.Benchmark;
import org.openjdk.jmh.annotations.Scope;
import org.openjdk.jmh.annotations.Setup;
import org.openjdk.jmh.annotations.State;
import org.openjdk.jmh.annotations.TearDown;

/** Taking something from a pool and giving it back, with no work in between. */
public final class PoolBenchmarks {
  static final int SIZE = 16;
  static final long ALLOCATION_BYTES = 4 << 20;

  private PoolBenchmarks() {}

  /** ctxpool's limited pool. */
  @State(Scope.Benchmark)
  public static class Ours {
    private ContextPool pool;
    private io.ctxpool.Scope model;

    @Setup
    public void open() {
      pool = Shared.GPU.limitedPool(SIZE, SIZE);
      model = Shared.GPU.scope("model", Model.EVICTABLE);
      model.allocate("w", 0, DType.U8, 1);
    }

    @TearDown
    public void close() {
      model.close();
      pool.close();
    }

    @Benchmark
    public void acquire() {
      pool.acquire(0).close();
    }

    @Benchmark
    public void acquireScope() {
      pool.acquire(model).close();
    }

    @Benchmark
    public Context current() {
      return pool.current();
    }
  }

  /** ctxpool's allocator. */
  @State(Scope.Benchmark)
  public static class Allocator {
    private final Device device = Shared.GPU.device(0);

    @Benchmark
    public void allocate() {
      device.allocateUninitialized(DType.U8, ALLOCATION_BYTES).close();
    }
  }

  /** The least that finding a thread's own object can cost. */
  @State(Scope.Benchmark)
  @SuppressWarnings("ThreadLocalUsage") // One for each instance, as a pool has.
  public static class Local {
    private final ThreadLocal<Object> local = ThreadLocal.withInitial(Object::new);

    @Benchmark
    public Object get() {
      return local.get();
    }
  }

  /** Commons Pool 2, full of plain objects, with its optional statistics off. */
  @State(Scope.Benchmark)
  public static class Commons {
    private GenericObjectPool<Object> pool;

    @Setup
    public void open() throws Exception {
      GenericObjectPoolConfig<Object> config = new GenericObjectPoolConfig<>();
      config.setMaxTotal(SIZE);
      config.setMaxIdle(SIZE);
      config.setJmxEnabled(false);
      config.setCollectDetailedStatistics(false);
      pool = new GenericObjectPool<>(new Objects(), config);
      pool.addObjects(SIZE);
    }

    @TearDown
    public void close() {
      pool.close();
    }

    @Benchmark
    public void borrow() throws Exception {
      pool.returnObject(pool.borrowObject());
    }

    private static final class Objects extends BasePooledObjectFactory<Object> {
      @Override
      public Object create() {
        return new Object();
      }

      @Override
      public PooledObject<Object> wrap(Object object) {
        return new DefaultPooledObject<>(object);
      }
    }
  }

  /** HikariCP, full of connections that do nothing. */
  @State(Scope.Benchmark)
  public static class Hikari {
    private HikariDataSource pool;

    @Setup
    public void open() throws SQLException {
      HikariConfig config = new HikariConfig();
      config.setDataSource(idle(DataSource.class));
      config.setMaximumPoolSize(SIZE);
      pool = new HikariDataSource(config);
      // It fills in the background, which must not run into the measurement.
      Connection[] all = new Connection[SIZE];
      for (int i = 0; i < SIZE; i++) {
        all[i] = pool.getConnection();
      }
      for (Connection connection : all) {
        connection.close();
      }
    }

    @TearDown
    public void close() {
      pool.close();
    }

    @Benchmark
    public void borrow() throws SQLException {
      pool.getConnection().close();
    }

    Connection take() throws SQLException {
      return pool.getConnection();
    }

    private static <T> T idle(Class<T> type) {
      return type.cast(
          Proxy.newProxyInstance(
              Hikari.class.getClassLoader(),
              new Class<?>[] {type},
              (proxy, method, args) -> {
                Class<?> result = method.getReturnType();
                if (result == void.class) {
                  return null;
                } else if (result == boolean.class) {
                  return method.getName().equals("isValid")
                      || method.getName().equals("getAutoCommit");
                } else if (result == int.class) {
                  return 0;
                }
                return result == Connection.class ? new Stub() : null;
              }));
    }

    /** A borrow makes this one call on its connection. Only setting up goes through the proxy. */
    private static final class Stub extends DelegatingConnection<Connection> {
      Stub() {
        super(idle(Connection.class));
      }

      @Override
      public void clearWarnings() {}
    }
  }
}
