package io.ctxpool;

import java.lang.management.ManagementFactory;
import java.util.LinkedHashMap;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.LongSupplier;
import java.util.function.Supplier;
import java.util.stream.Collectors;
import javax.management.Attribute;
import javax.management.AttributeList;
import javax.management.AttributeNotFoundException;
import javax.management.DynamicMBean;
import javax.management.InstanceAlreadyExistsException;
import javax.management.JMException;
import javax.management.MBeanAttributeInfo;
import javax.management.MBeanInfo;
import javax.management.MBeanOperationInfo;
import javax.management.ObjectName;
import javax.management.ReflectionException;
import org.jspecify.annotations.Nullable;

/** One runtime's figures in JMX, under the domain {@code io.ctxpool}. */
final class Beans {
  private final boolean enabled;
  private final Map<Object, ObjectName> registered = new ConcurrentHashMap<>();

  /** The lowest number that no other open runtime in this JVM has, in any class loader. */
  private volatile int number;

  Beans(boolean enabled) {
    this.enabled = enabled;
  }

  void add(GpuRuntime runtime) {
    Bean bean = new Bean("A ctxpool runtime", null).with("LeakedBuffers", runtime::leakedBuffers);
    int free = 0;
    while (!register(runtime, "Runtime,runtime=" + free, bean)) {
      free++;
    }
    number = free;
    addResidency(runtime);
    for (Device device : runtime.devices()) {
      Bean memory =
          new Bean("The memory of " + device, null)
              .with("UsedBytes", device::usedBytes)
              .with("NamedBytes", () -> device.memoryStats().namedBytes())
              .with("Buffers", () -> device.memoryStats().buffers())
              .with("MappedBytes", () -> device.memoryStats().mappedBytes())
              .with("LimitBytes", () -> device.memoryStats().limitBytes())
              .with("RoomBytes", () -> device.memoryStats().roomBytes());
      register(device, "Memory,runtime=" + number + ",device=" + device.index(), memory);
    }
  }

  private void addResidency(GpuRuntime runtime) {
    Bean bean =
        new Bean("The evictable scopes", () -> describeScopes(runtime))
            .with("Hits", () -> runtime.residencyStats().hits())
            .with("Misses", () -> runtime.residencyStats().misses())
            .with("WaitMillis", () -> runtime.residencyStats().waitTime().toMillis())
            .with("Wakes", () -> runtime.residencyStats().wakes())
            .with("Evictions", () -> runtime.residencyStats().evictions())
            .with("CopiedBytes", () -> runtime.residencyStats().copiedBytes());
    for (Residency place : Residency.values()) {
      String name = place.name().charAt(0) + place.name().substring(1).toLowerCase(Locale.ROOT);
      bean.with(name + "Scopes", () -> runtime.residencyStats().scopes(place))
          .with(name + "Bytes", () -> runtime.residencyStats().bytes(place));
    }
    register(bean, "Residency,runtime=" + number, bean);
  }

  private static String describeScopes(GpuRuntime runtime) {
    return runtime.scopes().values().stream()
        .map(scope -> scope + ": " + scope.residencyStats() + "\n")
        .collect(Collectors.joining());
  }

  void add(ContextPool pool) {
    Bean bean =
        new Bean("A pool of GPU contexts", pool::dump)
            .with("Total", () -> pool.stats().total())
            .with("Active", () -> pool.stats().active())
            .with("Idle", () -> pool.stats().idle())
            .with("Waiting", () -> pool.stats().waiting())
            .with("Acquired", () -> pool.stats().acquired())
            .with("Reclaimed", () -> pool.stats().reclaimed())
            .with("Timeouts", () -> pool.stats().timeouts());
    String name = pool.name.matches("[\\w. -]+") ? pool.name : ObjectName.quote(pool.name);
    String keys = "Pool,runtime=" + number + ",name=" + name;
    int copy = 1;
    while (!register(pool, copy == 1 ? keys : keys + ",copy=" + copy, bean)) {
      copy++;
    }
  }

  void remove(Object subject) {
    ObjectName name = registered.remove(subject);
    try {
      if (name != null) {
        ManagementFactory.getPlatformMBeanServer().unregisterMBean(name);
      }
    } catch (JMException e) {
      Events.LOG.log(System.Logger.Level.DEBUG, Errors.fitToLog("could not unregister " + name), e);
    }
  }

  void clear() {
    registered.keySet().forEach(this::remove);
  }

  /** Returns false if the name is taken. JMX's other refusals are no reason to stop working. */
  private boolean register(Object subject, String keys, Bean bean) {
    try {
      if (enabled) {
        ObjectName name = new ObjectName("io.ctxpool:type=" + keys);
        ManagementFactory.getPlatformMBeanServer().registerMBean(bean, name);
        registered.put(subject, name);
      }
    } catch (InstanceAlreadyExistsException e) {
      return false;
    } catch (JMException | SecurityException e) {
      Events.LOG.log(
          System.Logger.Level.WARNING,
          Errors.fitToLog("could not register " + keys + " with JMX"),
          e);
    }
    return true;
  }

  /**
   * Read-only numbers, and perhaps a {@code dump} operation. Being dynamic, it needs no public
   * type.
   */
  private static final class Bean implements DynamicMBean {
    private final String description;
    private final @Nullable Supplier<String> dump;
    private final Map<String, LongSupplier> figures = new LinkedHashMap<>();

    Bean(String description, @Nullable Supplier<String> dump) {
      this.description = description;
      this.dump = dump;
    }

    Bean with(String name, LongSupplier figure) {
      figures.put(name, figure);
      return this;
    }

    @Override
    public Object getAttribute(String name) throws AttributeNotFoundException {
      LongSupplier figure = figures.get(name);
      if (figure == null) {
        throw new AttributeNotFoundException(name);
      }
      return figure.getAsLong();
    }

    @Override
    public AttributeList getAttributes(String[] names) {
      AttributeList list = new AttributeList();
      for (String name : names) {
        LongSupplier figure = figures.get(name);
        if (figure != null) {
          list.add(new Attribute(name, figure.getAsLong()));
        }
      }
      return list;
    }

    @Override
    public void setAttribute(Attribute attribute) throws AttributeNotFoundException {
      throw new AttributeNotFoundException(attribute.getName() + " is read-only");
    }

    @Override
    public AttributeList setAttributes(AttributeList attributes) {
      return new AttributeList();
    }

    @Override
    public Object invoke(String operation, Object[] arguments, String[] signature)
        throws ReflectionException {
      if (dump == null || !operation.equals("dump")) {
        throw new ReflectionException(new NoSuchMethodException(operation));
      }
      return dump.get();
    }

    @Override
    public MBeanInfo getMBeanInfo() {
      MBeanAttributeInfo[] attributes =
          figures.keySet().stream()
              .map(name -> new MBeanAttributeInfo(name, "long", name, true, false, false))
              .toArray(MBeanAttributeInfo[]::new);
      MBeanOperationInfo[] operations = {
        new MBeanOperationInfo(
            "dump",
            "Lists the holders and waiters, or the scopes",
            null,
            String.class.getName(),
            MBeanOperationInfo.INFO)
      };
      return new MBeanInfo(
          Bean.class.getName(),
          description,
          attributes,
          null,
          dump == null ? null : operations,
          null);
    }
  }
}
