package io.ctxpool;

/** How to open a {@link Scope}. The choices hold for the scopes inside it too, until it closes. */
public final class ScopeOptions {
  final boolean evictable;
  final boolean drainDevice;

  private ScopeOptions(Builder builder) {
    evictable = builder.evictable;
    drainDevice = builder.drainDevice;
  }

  /** Starts from a plain scope. */
  public static Builder builder() {
    return new Builder();
  }

  /** Builds {@link ScopeOptions}. */
  public static final class Builder {
    private boolean evictable;
    private boolean drainDevice = true;

    private Builder() {}

    /**
     * Whether its buffers leave the device when others need the room, and come back when they are
     * used.
     */
    public Builder evictable(boolean evictable) {
      this.evictable = evictable;
      return this;
    }

    /**
     * Whether its checkpoints and evictions wait for all of the device's work once a buffer's
     * {@linkplain DeviceBuffer#address address} has been handed out, as by default. {@code false}
     * promises that work through a raw pointer is declared by an interop block, or has finished
     * when its lease closes.
     */
    public Builder drainDevice(boolean drainDevice) {
      this.drainDevice = drainDevice;
      return this;
    }

    /** The options, which never change and can be used again. */
    public ScopeOptions build() {
      return new ScopeOptions(this);
    }
  }
}
