package io.ctxpool.onnxruntime.example;

import ai.djl.huggingface.tokenizers.Encoding;
import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import dev.langchain4j.data.embedding.Embedding;
import dev.langchain4j.data.segment.TextSegment;
import dev.langchain4j.model.embedding.EmbeddingModel;
import dev.langchain4j.model.output.Response;
import io.ctxpool.ContextPool;
import io.ctxpool.Scope;
import io.ctxpool.onnxruntime.OnnxModel;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.function.Function;

/** all-MiniLM-L6-v2 as LangChain4j's embedding model. Any number of threads may share it. */
public final class MiniLmEmbeddings implements EmbeddingModel, AutoCloseable {
  private final HuggingFaceTokenizer tokenizer;
  private final OnnxModel model;

  /** {@code folder} is a download of Xenova/all-MiniLM-L6-v2. */
  public MiniLmEmbeddings(Scope scope, ContextPool pool, Path folder)
      throws IOException, OrtException {
    tokenizer =
        HuggingFaceTokenizer.builder()
            .optTokenizerPath(folder.resolve("tokenizer.json"))
            .optPadding(true)
            .optTruncation(true)
            .optMaxLength(256)
            .build();
    model = OnnxModel.open(scope, pool, folder.resolve("onnx/model.onnx"));
  }

  @Override
  public Response<List<Embedding>> embedAll(List<TextSegment> segments) {
    if (segments.isEmpty()) {
      return Response.from(List.of());
    }
    Encoding[] texts = tokenizer.batchEncode(segments.stream().map(TextSegment::text).toList());
    try (OnnxTensor ids = tensor(texts, Encoding::getIds);
        OnnxTensor mask = tensor(texts, Encoding::getAttentionMask);
        OnnxTensor types = tensor(texts, Encoding::getTypeIds);
        OrtSession.Result out =
            model.run(Map.of("input_ids", ids, "attention_mask", mask, "token_type_ids", types))) {
      float[][][] tokens = (float[][][]) out.get(0).getValue();
      List<Embedding> embeddings = new ArrayList<>();
      for (int text = 0; text < texts.length; text++) {
        embeddings.add(mean(tokens[text], texts[text].getAttentionMask()));
      }
      return Response.from(embeddings);
    } catch (OrtException e) {
      throw new IllegalStateException(e);
    }
  }

  @Override
  public void close() {
    model.close();
    tokenizer.close();
  }

  private static OnnxTensor tensor(Encoding[] texts, Function<Encoding, long[]> part)
      throws OrtException {
    return OnnxTensor.createTensor(
        OrtEnvironment.getEnvironment(), Arrays.stream(texts).map(part).toArray(long[][]::new));
  }

  /** The direction of the mean of the tokens that are not padding. */
  private static Embedding mean(float[][] tokens, long[] mask) {
    float[] sum = new float[tokens[0].length];
    for (int token = 0; token < tokens.length && mask[token] != 0; token++) {
      for (int i = 0; i < sum.length; i++) {
        sum[i] += tokens[token][i];
      }
    }
    Embedding embedding = Embedding.from(sum);
    embedding.normalize();
    return embedding;
  }
}
