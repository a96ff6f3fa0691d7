package io.ctxpool;

import jdk.jfr.Category;
import jdk.jfr.DataAmount;
import jdk.jfr.Description;
import jdk.jfr.Event;
import jdk.jfr.Label;
import jdk.jfr.Name;
import jdk.jfr.StackTrace;
import jdk.jfr.Timespan;

/**
 * A wake or an eviction, for Flight Recorder. It has no Java caller to time, so its time is a
 * field.
 */
@Name("io.ctxpool.Residency")
@Label("GPU Scope Move")
@Description("An evictable scope that has just left its device or come back")
@Category("ctxpool")
@StackTrace(false)
final class ResidencyEvent extends Event {
  @Label("Scope")
  String scope = "";

  @Label("From")
  String from = "";

  @Label("To")
  String to = "";

  @Label("Bytes")
  @DataAmount
  long bytes;

  @Label("Elapsed")
  @Timespan
  long elapsed;

  /** Takes its fields between zero characters, with the name last. */
  static void report(String text) {
    String[] fields = text.split("\0", 5);
    ResidencyEvent event = new ResidencyEvent();
    event.from = Residency.of(Integer.parseInt(fields[0])).name();
    event.to = Residency.of(Integer.parseInt(fields[1])).name();
    event.bytes = Long.parseLong(fields[2]);
    event.elapsed = Long.parseLong(fields[3]);
    event.scope = fields[4];
    event.commit();
  }
}
