"""Writes the reference for PretrainedTest: python minilm_vectors.py > minilm_vectors.tsv

Each line is a text, then its vector from sentence-transformers/all-MiniLM-L6-v2, with tabs between.
It needs the package sentence-transformers, which the tests do not install.
"""

from sentence_transformers import SentenceTransformer  # type: ignore[import-not-found]

TEXTS = [
    "How do I bake bread?",
    "x",
    "The goalkeeper saved two penalties in the final.",
    "Crème brûlée in Zürich costs €12.50, but 東京 is cheaper!",
    " ".join(f"Line {n} goes past the tokens that the model reads." for n in range(30)),
]

if __name__ == "__main__":
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    for text, vector in zip(TEXTS, model.encode(TEXTS), strict=True):
        print(text, *(f"{value:.6f}" for value in vector), sep="\t")
