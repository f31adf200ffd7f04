"""One library in a process of its own. It answers each line of inputs, and times that."""

import json
import os
import sys
import tempfile
import time

THREADS = len(os.sched_getaffinity(0))


def onnx_runtime(file):
    """With batches sorted by length, which spares it most of the padding."""
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    def download(name):
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", name)

    session = onnxruntime.InferenceSession(download(f"onnx/{file}.onnx"))
    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.no_padding()

    def embed(texts):
        ids = [each.ids for each in tokenizer.encode_batch(texts)]
        order, vectors = np.argsort(list(map(len, ids))), np.empty((len(texts), 384), np.float32)
        for batch in np.array_split(order, -(-len(texts) // 32)):
            tokens = np.zeros((len(batch), len(ids[batch[-1]])), np.int64)
            for row, index in zip(tokens, batch, strict=True):
                row[: len(ids[index])] = ids[index]
            mask = (tokens > 0).astype(np.int64)
            feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
            vectors[batch] = (session.run(None, feed)[0] * mask[..., None].astype("f")).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def sentence_transformers(model):
    from sentence_transformers import SentenceTransformer

    encode = SentenceTransformer(model).encode
    return lambda texts: [encode(text) for text in texts]


def cross_encoder(model):
    from sentence_transformers import CrossEncoder

    predict = CrossEncoder(model).predict
    return lambda jobs: [predict([(query, each) for each in rest]) for query, *rest in jobs]


def faster_whisper(model):
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(model, copy_files=["tokenizer.json"]).convert(folder, force=True)
        whisper = WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=THREADS)
    greedy = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda files: [
        "".join(each.text for each in whisper.transcribe(file, **greedy)[0]) for file in files
    ]


if __name__ == "__main__":
    work = globals()[sys.argv[1]](sys.argv[2])
    for line in sys.stdin:
        inputs, began = json.loads(line), time.perf_counter()
        results = work(inputs)
        reply = [time.perf_counter() - began, results]
        print(json.dumps(reply, default=lambda array: array.tolist()), flush=True)
