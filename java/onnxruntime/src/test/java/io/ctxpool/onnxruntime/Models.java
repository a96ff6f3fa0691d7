package io.ctxpool.onnxruntime;

import static io.ctxpool.onnxruntime.Graph.ANY;
import static io.ctxpool.onnxruntime.Graph.FLOAT;
import static io.ctxpool.onnxruntime.Graph.INT64;

import java.util.List;
import java.util.Map;

/** Models with random weights. Each has one input, x, and one output, y. */
final class Models {
  static final int WIDTH = 512;
  static final int LAYERS = 4;
  static final long DENSE_BYTES = 4L * WIDTH * WIDTH * LAYERS;

  private Models() {}

  /** From rows of {@link #WIDTH} to the same. */
  static byte[] dense(long seed) {
    Graph graph = new Graph(seed);
    String x = graph.input("x", FLOAT, ANY, WIDTH);
    for (int layer = 0; layer < LAYERS; layer++) {
      x = graph.op("Tanh", graph.op("MatMul", x, graph.weight(WIDTH, WIDTH)));
    }
    return graph.output("y", FLOAT, x).toModel();
  }

  /** A residual network, from images of 3 by 32 by 32 to 10 scores. */
  static byte[] convolutional() {
    Graph graph = new Graph(1);
    Map<String, Object> same = Map.of("pads", List.of(1, 1, 1, 1));
    Map<String, Object> halve = Map.of("kernel_shape", List.of(2, 2), "strides", List.of(2, 2));
    String x = graph.input("x", FLOAT, ANY, 3, 32, 32);
    for (int from = 3, to = 16; to <= 64; from = to, to *= 2) {
      x = graph.op("Tanh", graph.op("Conv", same, x, graph.weight(to, from, 3, 3)));
      String branch = graph.op("Relu", graph.op("Conv", same, x, graph.weight(to, to, 3, 3)));
      x = graph.op("MaxPool", halve, graph.op("Add", x, branch));
    }
    x = graph.op("Flatten", graph.op("GlobalAveragePool", x));
    return graph.output("y", FLOAT, graph.op("MatMul", x, graph.weight(64, 10))).toModel();
  }

  /** A transformer's encoder with heads of 32, from token ids to one vector for each text. */
  static byte[] encoder(int vocabulary, int width, int layers) {
    Graph graph = new Graph(1);
    String ids = graph.input("x", INT64, ANY, ANY);
    String x = normalize(graph, width, graph.op("Gather", graph.weight(vocabulary, width), ids));
    for (int layer = 0; layer < layers; layer++) {
      String q = heads(graph, width, x, List.of(0, 2, 1, 3));
      String k = heads(graph, width, x, List.of(0, 2, 3, 1));
      String v = heads(graph, width, x, List.of(0, 2, 1, 3));
      String scores = graph.op("Div", graph.op("MatMul", q, k), graph.scalar(Math.sqrt(32)));
      String mixed = graph.op("MatMul", graph.op("Softmax", scores), v);
      mixed = graph.op("Transpose", Map.of("perm", List.of(0, 2, 1, 3)), mixed);
      mixed = graph.op("Reshape", mixed, graph.longs(0, 0, width));
      x = normalize(graph, width, graph.op("Add", linear(graph, mixed, width, width), x));

      String wide = linear(graph, x, width, 4 * width);
      String erf = graph.op("Erf", graph.op("Div", wide, graph.scalar(Math.sqrt(2))));
      String gelu = graph.op("Mul", wide, graph.op("Add", erf, graph.scalar(1)));
      gelu = graph.op("Mul", gelu, graph.scalar(0.5));
      x = normalize(graph, width, graph.op("Add", linear(graph, gelu, 4 * width, width), x));
    }
    String mean = graph.op("ReduceMean", Map.of("axes", List.of(1), "keepdims", 0), x);
    return graph.output("y", FLOAT, mean).toModel();
  }

  private static String heads(Graph graph, int width, String x, List<Integer> order) {
    String split =
        graph.op("Reshape", linear(graph, x, width, width), graph.longs(0, 0, width / 32, 32));
    return graph.op("Transpose", Map.of("perm", order), split);
  }

  private static String linear(Graph graph, String x, int from, int to) {
    return graph.op("Add", graph.op("MatMul", x, graph.weight(from, to)), graph.weight(to));
  }

  private static String normalize(Graph graph, int width, String x) {
    return graph.op("LayerNormalization", x, graph.weight(width), graph.weight(width));
  }
}
