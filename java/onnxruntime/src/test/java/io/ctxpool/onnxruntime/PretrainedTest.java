package io.ctxpool.onnxruntime;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.onnxruntime.OnnxTensor;
import dev.langchain4j.data.embedding.Embedding;
import dev.langchain4j.data.segment.TextSegment;
import dev.langchain4j.store.embedding.CosineSimilarity;
import io.ctxpool.Scope;
import io.ctxpool.onnxruntime.example.MiniLmEmbeddings;
import io.ctxpool.onnxruntime.example.Search;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;

@EnabledIfSystemProperty(
    named = "models",
    matches = ".+",
    disabledReason = "needs the pretrained models")
class PretrainedTest extends OnnxFixture {
  private static Path download(String name) {
    return Path.of(System.getProperty("models"), name);
  }

  @Test
  void miniLmAgreesWithPythonBeforeAndAfterAnEviction() throws Exception {
    List<String[]> reference;
    try (InputStream lines = getClass().getResourceAsStream("/minilm_vectors.tsv")) {
      reference =
          new String(lines.readAllBytes(), UTF_8)
              .lines()
              .map(line -> line.split("\t", -1))
              .toList();
    }
    Scope scope = evictable("minilm");
    try (MiniLmEmbeddings model = new MiniLmEmbeddings(scope, pool, download("all-MiniLM-L6-v2"))) {
      for (int round = 0; round < 2; round++) {
        List<Embedding> vectors =
            model
                .embedAll(reference.stream().map(line -> TextSegment.from(line[0])).toList())
                .content();
        for (int at = 0; at < reference.size(); at++) {
          Embedding expected =
              Embedding.from(Arrays.stream(reference.get(at)).skip(1).map(Float::valueOf).toList());
          double cosine = CosineSimilarity.between(expected, vectors.get(at));
          assertTrue(cosine >= 0.9999, cosine + " for " + reference.get(at)[0]);
        }
        scope.evict();
        assertEquals(0, used());
      }
      // The CPU provider keeps the table of tokens, which is half of the model, in its own memory.
      assertTrue(scope.sizeBytes() > 40 * MIB, scope.sizeBytes() + " bytes");
      Search search = new Search(model);
      assertTrue(search.answer("How do I bake bread?").contains("dough"));
      assertTrue(search.answer("I feel ill").contains("fever"));
    }
  }

  @Test
  void aSpeechModelMatchesPlainOnnxRuntime() throws Exception {
    Path file = download("piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx");
    long[] phonemes = {1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2};
    Scope scope = evictable("voice");
    try (OnnxTensor ids = OnnxTensor.createTensor(ORT, new long[][] {phonemes});
        OnnxTensor lengths = OnnxTensor.createTensor(ORT, new long[] {phonemes.length});
        OnnxTensor noNoise = OnnxTensor.createTensor(ORT, new float[] {0, 1, 0});
        OnnxModel model = OnnxModel.open(scope, pool, file, EXACT)) {
      Map<String, OnnxTensor> inputs =
          Map.of("input", ids, "input_lengths", lengths, "scales", noNoise);
      float[] sound = plain(Files.readAllBytes(file), inputs);
      assertTrue(sound.length > 2000);
      assertClose(sound, run(model, inputs));
      scope.evict();
      assertClose(sound, run(model, inputs));
    }
  }
}
