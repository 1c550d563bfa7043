"""Writes `data/retrievers.json`. Run it as `python -m tests.make_retrievers`, with sentence-transformers installed."""

import json
from tempfile import TemporaryDirectory

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import retrievers, tiny
from tests.retrievers import DOCUMENTS, NO, QUERY, YES

# As the model card of Qwen3-Reranker has them. It tokenizes the three parts one by one.
CARD = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n',
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {}\n<Document>: {}",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)


def embed(folder):
    model = SentenceTransformer(folder, device="cpu")
    documents = model.encode(DOCUMENTS, batch_size=1)
    query = model.encode(QUERY, prompt_name="query")
    scores = model.similarity(query, documents)[0].numpy()
    model.max_seq_length = 40
    return {"documents": documents, "query": query, "scores": scores, "truncated": model.encode(DOCUMENTS[1])}


def rerank(folder):
    model = CrossEncoder(folder, device="cpu", activation_fn=torch.nn.Identity())
    return {"scores": model.predict([(QUERY, document) for document in DOCUMENTS[:2]], batch_size=1)}


def rerank_by_the_card(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    scores = []
    for document in DOCUMENTS[:2]:
        ids = [id for part in CARD for id in tokenizer.encode(part.format(QUERY, document))]
        logits = model(torch.tensor([ids])).logits[0, -1]
        scores.append((logits[YES] - logits[NO]).item())
    return {"scores": scores}


if __name__ == "__main__":
    found = {}
    for name in retrievers.EMBEDDERS | retrievers.RERANKERS:
        run = embed if name in retrievers.EMBEDDERS else rerank_by_the_card if name == "first_reranker" else rerank
        with TemporaryDirectory() as folder, torch.no_grad():
            answers = run(str(retrievers.write(folder, name)))
        found[name] = {key: np.asarray(values, float).round(5).tolist() for key, values in answers.items()}
    (tiny.DATA / "retrievers.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")
