package io.ctxpool.onnxruntime;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnknownFieldSet;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;

/** Writes ONNX models. The numbers are those of the fields in onnx.proto. */
final class Graph {
  static final int FLOAT = 1;
  static final int INT64 = 7;
  static final int STRING = 8;

  /** A dimension that each run chooses. */
  static final long ANY = -1;

  private final List<Object> fields = new ArrayList<>(List.of(2, "graph"));
  private final SplittableRandom random;
  private int values;

  Graph(long seed) {
    random = new SplittableRandom(seed);
  }

  String input(String name, int type, long... shape) {
    List<Object> dims = new ArrayList<>();
    for (long length : shape) {
      dims.addAll(List.of(1, length == ANY ? message(2, name + dims.size()) : message(1, length)));
    }
    ByteString tensor = message(1, (long) type, 2, message(dims.toArray()));
    fields.addAll(List.of(11, message(1, name, 2, message(1, tensor))));
    return name;
  }

  /** Random, and small enough that a product with it stays near 1. */
  String weight(long... shape) {
    long count = Arrays.stream(shape).reduce(1, Math::multiplyExact);
    float[] weights = new float[(int) count];
    double scale =
        Math.sqrt(3.0 / Math.min((double) shape[0], Math.max(1, (double) count / shape[0])));
    for (int i = 0; i < count; i++) {
      weights[i] = (float) (scale * random.nextDouble(-1, 1));
    }
    return floats("v" + values++, weights, shape);
  }

  String floats(String name, float[] weights, long... shape) {
    return initializer(name, FLOAT, shape, 9, ByteString.copyFrom(bytes(weights)));
  }

  String scalar(double value) {
    return floats("v" + values++, new float[] {(float) value});
  }

  String longs(long... numbers) {
    ByteBuffer bytes = ByteBuffer.allocate(8 * numbers.length).order(ByteOrder.LITTLE_ENDIAN);
    bytes.asLongBuffer().put(numbers);
    return initializer(
        "v" + values++, INT64, new long[] {numbers.length}, 9, ByteString.copyFrom(bytes));
  }

  String strings(String... texts) {
    Object[] data = Arrays.stream(texts).flatMap(text -> List.of(6, text).stream()).toArray();
    return initializer("v" + values++, STRING, new long[] {texts.length}, data);
  }

  /** Floats that are the whole of a file beside the model. */
  String external(String name, String file, long... shape) {
    return initializer(name, FLOAT, shape, 13, message(1, "location", 2, file), 14, 1L);
  }

  String op(String type, String... inputs) {
    return op(type, Map.of(), inputs);
  }

  /** Each attribute is a long or a list of them. */
  String op(String type, Map<String, Object> attributes, String... inputs) {
    return node(type, "v" + values++, attributes, inputs);
  }

  Graph output(String name, int type, String value) {
    node("Identity", name, Map.of(), value);
    fields.addAll(List.of(12, message(1, name, 2, message(1, message(1, (long) type)))));
    return this;
  }

  byte[] toModel() {
    return message(1, 8L, 8, message(2, 17L), 7, message(fields.toArray())).toByteArray();
  }

  static byte[] bytes(float[] values) {
    ByteBuffer bytes = ByteBuffer.allocate(4 * values.length).order(ByteOrder.LITTLE_ENDIAN);
    bytes.asFloatBuffer().put(values);
    return bytes.array();
  }

  private String node(
      String type, String output, Map<String, Object> attributes, String... inputs) {
    List<Object> node = new ArrayList<>(List.of(2, output, 4, type));
    Arrays.stream(inputs).forEach(input -> node.addAll(List.of(1, input)));
    attributes.forEach(
        (name, value) -> {
          List<Object> attribute = new ArrayList<>(List.of(1, name));
          if (value instanceof List<?> numbers) {
            attribute.addAll(List.of(20, 7L));
            numbers.forEach(number -> attribute.addAll(List.of(8, number)));
          } else {
            attribute.addAll(List.of(20, 2L, 3, value));
          }
          node.addAll(List.of(5, message(attribute.toArray())));
        });
    fields.addAll(List.of(1, message(node.toArray())));
    return output;
  }

  private String initializer(String name, int type, long[] shape, Object... data) {
    List<Object> tensor = new ArrayList<>(List.of(8, name, 2, (long) type));
    Arrays.stream(shape).forEach(length -> tensor.addAll(List.of(1, length)));
    tensor.addAll(List.of(data));
    fields.addAll(List.of(5, message(tensor.toArray())));
    return name;
  }

  /** From pairs of a field's number and its value. */
  private static ByteString message(Object... pairs) {
    UnknownFieldSet.Builder message = UnknownFieldSet.newBuilder();
    for (int at = 0; at < pairs.length; at += 2) {
      UnknownFieldSet.Field.Builder field = UnknownFieldSet.Field.newBuilder();
      if (pairs[at + 1] instanceof Number number) {
        field.addVarint(number.longValue());
      } else if (pairs[at + 1] instanceof String text) {
        field.addLengthDelimited(ByteString.copyFromUtf8(text));
      } else {
        field.addLengthDelimited((ByteString) pairs[at + 1]);
      }
      message.mergeField((Integer) pairs[at], field.build());
    }
    return message.build().toByteString();
  }
}
