"""Whiten the sentence embeddings of a corpus, and see what that does to retrieval and to their spectrum.

The corpus is a UTF-8 file with one sentence a line; by default, the sentences of Python's own manual.
It needs transformers and matplotlib, and downloads the model (90 MB) from the Hugging Face hub.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import whiten

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def manual() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    return re.findall(r"(?<=\. )[A-Z][\w ,’()\"-]{30,160}\.(?= )", text)


@torch.no_grad()
def embed(sentences: list[str]) -> Iterator[Tensor]:
    """Batches of (64, 384): the mean over each sentence's tokens, scaled to length 1."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    for start in range(0, len(sentences), 64):
        tokens = tokenizer(sentences[start : start + 64], padding=True, truncation=True, return_tensors="pt")
        summed = (model(**tokens).last_hidden_state * tokens.attention_mask.unsqueeze(2)).sum(1)
        yield torch.nn.functional.normalize(summed)


def read_sentences(corpus: Path | None) -> list[str]:
    """Each once, and by length, which keeps the padding short."""
    lines = corpus.read_text(encoding="utf-8-sig").splitlines() if corpus else manual()
    return sorted({" ".join(line.split()) for line in lines} - {""}, key=lambda line: (len(line), line))


def recall(queries: Tensor, documents: Tensor) -> float:
    """The share of the queries whose own document has the highest cosine."""
    documents = torch.nn.functional.normalize(documents)
    found = torch.cat([(part @ documents.T).argmax(1) for part in queries.split(1024)])
    return (found == torch.arange(len(queries))).float().mean().item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default="spectrum.png", help="the plot (default: %(default)s)")
    options = parser.parse_args(argv)
    if len(sentences := read_sentences(options.corpus)) < 2:
        parser.error("the corpus needs at least two different sentences")

    documents = torch.cat(list(embed(sentences)))  # `fit` would also take the generator itself
    queries = torch.cat(list(embed([" ".join(sentence.split()[:8:2]) for sentence in sentences])))
    default, exact = whiten.Whitener().fit(documents), whiten.Whitener(shrinkage=0).fit(documents)
    print(f"{len(sentences)} sentences span {default.rank} of {default.num_features} directions")
    print(f"The default shrinkage is {default.shrinkage_:.2f}. A query is four words of its sentence.")

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, whitener in {"unwhitened": torch.nn.Identity(), "exact": exact, "default": default}.items():
        print(f"{name}: recall@1 {recall(whitener(queries), whitener(documents)):.3f}")
        variances = torch.linalg.eigvalsh(whitener(documents).double().T.cov()).flip(0)[: default.rank]
        axes.semilogy(range(1, default.rank + 1), variances / variances.mean(), label=name)
    axes.set(xlabel="Principal direction", ylabel="Variance over the mean variance", ylim=(1e-3, 1e2))
    axes.legend(frameon=False)
    figure.savefig(options.out, dpi=150)


if __name__ == "__main__":
    main()
