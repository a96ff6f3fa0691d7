package io.ctxpool.onnxruntime;

import com.google.protobuf.ByteString;
import com.google.protobuf.CodedInputStream;
import com.google.protobuf.UnknownFieldSet;
import com.google.protobuf.UnknownFieldSet.Field;
import io.ctxpool.DeviceBuffer;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * Rewrites a model so that some of its weights are inputs.
 *
 * <p>ONNX Runtime takes a weight for a constant, even one from {@code addInitializer}: it folds,
 * fuses and repacks it into copies that a later change to the buffer would not reach.
 */
final class WeightsAsInputs {
  // Field numbers of onnx.proto.
  private static final int MODEL_GRAPH = 7;
  private static final int GRAPH_INITIALIZER = 5;
  private static final int GRAPH_INPUT = 11;
  private static final int TENSOR_DIMS = 1;
  private static final int TENSOR_DATA_TYPE = 2;
  private static final int TENSOR_NAME = 8;
  private static final int VALUE_NAME = 1;
  private static final int VALUE_TYPE = 2;
  private static final int TYPE_TENSOR = 1;
  private static final int TENSOR_TYPE_ELEMENT = 1;
  private static final int TENSOR_TYPE_SHAPE = 2;
  private static final int SHAPE_DIM = 1;
  private static final int DIM_VALUE = 1;

  private WeightsAsInputs() {}

  static byte[] rewrite(byte[] original, Map<String, DeviceBuffer> weights) {
    try {
      UnknownFieldSet model = UnknownFieldSet.parseFrom(original);
      UnknownFieldSet graph =
          rewriteGraph(UnknownFieldSet.parseFrom(bytes(model, MODEL_GRAPH)), weights);
      return model.toBuilder().addField(MODEL_GRAPH, of(graph)).build().toByteArray();
    } catch (IOException e) {
      throw new IllegalArgumentException(
          "weights can be given only for a model in the .onnx format, and this is not one: "
              + e.getMessage(),
          e);
    }
  }

  private static UnknownFieldSet rewriteGraph(
      UnknownFieldSet graph, Map<String, DeviceBuffer> weights) throws IOException {
    Field.Builder inputs = Field.newBuilder(graph.getField(GRAPH_INPUT));
    Set<String> inputNames = new HashSet<>();
    for (ByteString input : graph.getField(GRAPH_INPUT).getLengthDelimitedList()) {
      inputNames.add(bytes(UnknownFieldSet.parseFrom(input), VALUE_NAME).toStringUtf8());
    }
    Field.Builder kept = Field.newBuilder();
    List<String> others = new ArrayList<>();
    for (ByteString initializer : graph.getField(GRAPH_INITIALIZER).getLengthDelimitedList()) {
      UnknownFieldSet tensor = UnknownFieldSet.parseFrom(initializer);
      String name = bytes(tensor, TENSOR_NAME).toStringUtf8();
      DeviceBuffer buffer = weights.get(name);
      if (buffer == null) {
        kept.addLengthDelimited(initializer);
        others.add(name);
        continue;
      }
      checkMatch(name, tensor, buffer);
      if (inputNames.add(name)) {
        inputs.addLengthDelimited(input(name, buffer).toByteString());
      }
    }
    for (String name : weights.keySet()) {
      if (!inputNames.contains(name)) {
        throw new IllegalArgumentException(
            "the model has no weight named \"%s\". Those that were not given begin with %s"
                .formatted(name, others.subList(0, Math.min(5, others.size()))));
      }
    }
    return graph.toBuilder()
        .addField(GRAPH_INITIALIZER, kept.build())
        .addField(GRAPH_INPUT, inputs.build())
        .build();
  }

  private static void checkMatch(String name, UnknownFieldSet tensor, DeviceBuffer buffer)
      throws IOException {
    List<Long> shape = new ArrayList<>(tensor.getField(TENSOR_DIMS).getVarintList());
    for (CodedInputStream packed = bytes(tensor, TENSOR_DIMS).newCodedInput();
        !packed.isAtEnd(); ) {
      shape.add(packed.readInt64());
    }
    List<Long> type = tensor.getField(TENSOR_DATA_TYPE).getVarintList();
    if (!shape.equals(Arrays.stream(buffer.shape()).boxed().toList())
        || !type.contains((long) ElementTypes.of(buffer))) {
      throw new IllegalArgumentException(
          "%s cannot replace the model's weight \"%s\", which has the shape %s and ONNX's element type %s, not %d"
              .formatted(buffer, name, shape, type, ElementTypes.of(buffer)));
    }
  }

  private static UnknownFieldSet input(String name, DeviceBuffer buffer) {
    Field.Builder dims = Field.newBuilder();
    for (long length : buffer.shape()) {
      dims.addLengthDelimited(message(DIM_VALUE, of(length)).build().toByteString());
    }
    UnknownFieldSet shape = message(SHAPE_DIM, dims.build()).build();
    UnknownFieldSet tensor =
        message(TENSOR_TYPE_ELEMENT, of(ElementTypes.of(buffer)))
            .addField(TENSOR_TYPE_SHAPE, of(shape))
            .build();
    return message(
            VALUE_NAME,
            Field.newBuilder().addLengthDelimited(ByteString.copyFromUtf8(name)).build())
        .addField(VALUE_TYPE, of(message(TYPE_TENSOR, of(tensor)).build()))
        .build();
  }

  private static ByteString bytes(UnknownFieldSet message, int number) {
    return ByteString.copyFrom(message.getField(number).getLengthDelimitedList());
  }

  private static UnknownFieldSet.Builder message(int number, Field field) {
    return UnknownFieldSet.newBuilder().addField(number, field);
  }

  private static Field of(long number) {
    return Field.newBuilder().addVarint(number).build();
  }

  private static Field of(UnknownFieldSet message) {
    return Field.newBuilder().addLengthDelimited(message.toByteString()).build();
  }
}
