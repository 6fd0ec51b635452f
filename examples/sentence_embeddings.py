"""Whiten the sentence embeddings of a corpus, and plot their spectrum before and after.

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


def mean_cosine(embeddings: Tensor) -> float:
    """Between different sentences."""
    count, total = len(embeddings), torch.nn.functional.normalize(embeddings).sum(0)
    return float(total @ total - count) / (count * (count - 1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default="spectrum.png", help="the plot (default: %(default)s)")
    options = parser.parse_args(argv)
    lines = options.corpus.read_text(encoding="utf-8-sig").splitlines() if options.corpus else manual()
    sentences = sorted({line.strip() for line in lines} - {""}, key=lambda line: (len(line), line))
    if len(sentences) < 2:
        parser.error("the corpus needs at least two different sentences")

    batches = list(embed(sentences))  # kept for the plot; `fit` would take the generator itself
    whitener = whiten.Whitener().fit(batches)
    embeddings = torch.cat(batches)
    print(f"{len(sentences)} sentences span {whitener.rank} of {whitener.num_features} directions")
    print(f"shrinkage {whitener.shrinkage_:.2f}; it is 0 from five sentences for each direction on")

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, values in {"before": embeddings, "after": whitener(embeddings)}.items():
        spread = whiten.metrics.effective_rank(values)
        print(f"{name}: effective rank {spread:.1f}, mean cosine {mean_cosine(values):.3f}")
        variances = torch.linalg.eigvalsh(values.double().T.cov()).flip(0)[: whitener.rank]
        axes.semilogy(range(1, whitener.rank + 1), variances / variances.mean(), label=name)
    axes.set(xlabel="Principal direction", ylabel="Variance over the mean variance")
    axes.legend(frameon=False)
    figure.savefig(options.out, dpi=150)


if __name__ == "__main__":
    main()
