package io.ctxpool.onnxruntime.example;

import dev.langchain4j.data.embedding.Embedding;
import dev.langchain4j.data.segment.TextSegment;
import dev.langchain4j.model.embedding.EmbeddingModel;
import dev.langchain4j.store.embedding.CosineSimilarity;
import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Scope;
import io.ctxpool.ScopeOptions;
import java.nio.file.Path;
import java.util.Comparator;
import java.util.List;
import java.util.stream.IntStream;

/** Searches a few sentences by meaning, with a model that leaves the device between questions. */
public final class Search {
  private static final List<String> CORPUS =
      List.of(
          "Knead the dough for ten minutes, then leave it to rise.",
          "The train to the airport leaves from platform four.",
          "Tomato seedlings need six hours of sun and water every other day.",
          "A checkpoint lets a training job carry on after its machine is lost.",
          "The goalkeeper saved two penalties in the final.",
          "Interest on the loan is charged monthly.",
          "Wolves hunt in packs across the northern forests.",
          "Rest, fluids and paracetamol will bring a fever down.");

  private final EmbeddingModel model;
  private final List<Embedding> vectors;

  public Search(EmbeddingModel model) {
    this.model = model;
    this.vectors = model.embedAll(CORPUS.stream().map(TextSegment::from).toList()).content();
  }

  /** The sentence that is nearest in meaning. */
  public String answer(String question) {
    Embedding asked = model.embed(question).content();
    return IntStream.range(0, CORPUS.size())
        .boxed()
        .max(Comparator.comparingDouble(at -> CosineSimilarity.between(asked, vectors.get(at))))
        .map(CORPUS::get)
        .orElseThrow();
  }

  /** The arguments are questions. The property {@code models} names the folder of downloads. */
  public static void main(String[] args) throws Exception {
    Path folder = Path.of(System.getProperty("models"), "all-MiniLM-L6-v2");
    try (GpuRuntime gpu = GpuRuntime.builder().memoryLimit(512L << 20).open();
        ContextPool pool = gpu.limitedPool(4, 4);
        Scope scope = gpu.scope("minilm", ScopeOptions.builder().evictable(true).build());
        MiniLmEmbeddings model = new MiniLmEmbeddings(scope, pool, folder)) {
      Search search = new Search(model);
      for (String question :
          args.length > 0 ? List.of(args) : List.of("How do I bake bread?", "I feel ill")) {
        scope.evict();
        System.out.printf("%s%n  %s%n", question, search.answer(question));
      }
      System.out.printf(
          "%d MiB of weights, woken %d times%n",
          scope.sizeBytes() >> 20, scope.residencyStats().wakes());
    }
  }
}
