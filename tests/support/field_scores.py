"""Each task on public data, by Muster and by the field's own libraries. Tests take a few rows, and a benchmark all."""

import csv
import gzip
import io
import json
from contextlib import redirect_stdout
from itertools import pairwise
from statistics import fmean

import torch
import transformers
from PIL import Image

from tests.support.generators import write_rows
from tests.support.needs import hub_model, public_data

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_TREC_NAMES = {"ndcg@10": "ndcg_cut_10", "map@10": "map_cut_10", "recall@100": "recall_100"}


def write_beir(folder, corpus, queries, qrels):
    (folder / "qrels").mkdir(parents=True)
    write_rows(folder / "corpus.jsonl", corpus)
    write_rows(folder / "queries.jsonl", [{"_id": key, "text": text} for key, text in queries.items()])
    lines = [f"{query}\t{key}\t{grade}\n" for query, grades in qrels.items() for key, grade in grades.items()]
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return str(folder)


def trec_eval(qrels, run):
    """Return each query's measures by pytrec_eval. `run` has each query's scores by document."""
    import pytrec_eval

    found = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "map_cut.10", "recall.100", "recip_rank"}).evaluate(
        run
    )
    return {
        query: {ours: own[theirs] for ours, theirs in _TREC_NAMES.items()}
        | {"mrr@10": own["recip_rank"] * (own["recip_rank"] >= 0.1)}
        for query, own in found.items()
    }


def trec_means(qrels, run):
    found = trec_eval(qrels, run).values()
    return {name: fmean(own[name] for own in found) for name in (*_TREC_NAMES, "mrr@10")}


def retrieval_scores(model, corpus, queries, qrels):
    """`model` is a `SentenceTransformer`."""
    documents = model.encode_document([f"{each.get('title', '')} {each['text']}".strip() for each in corpus])
    scores = model.similarity(model.encode_query([queries[key] for key in qrels]), documents).tolist()
    ids = [each["_id"] for each in corpus]
    return trec_means(qrels, {key: dict(zip(ids, own, strict=True)) for key, own in zip(qrels, scores, strict=True)})


def coco_scores(document, detections):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}} | document
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
    return dict(zip(("map", "map_50", "map_75"), evaluation.stats.tolist(), strict=False))


def answer_of(model, tokenizer, question, context, window=384, overlap=128):
    """Return the best answer, and how far it is above "no answer", by trying every span in every window."""
    options = {"truncation": "only_second", "max_length": window, "stride": overlap, "padding": True}
    inputs = tokenizer(
        question, context, **options, return_overflowing_tokens=True, return_offsets_mapping=True, return_tensors="pt"
    )
    with torch.no_grad():
        output = model(**{name: inputs[name] for name in tokenizer.model_input_names})
    starts, ends, spans = output.start_logits.tolist(), output.end_logits.tolist(), []
    for row, offsets in enumerate(inputs["offset_mapping"].tolist()):
        own = [place for place, sequence in enumerate(inputs.sequence_ids(row)) if sequence == 1]
        pairs = ((first, last) for number, first in enumerate(own) for last in own[number : number + 30])
        spans += [(starts[row][first] + ends[row][last], offsets[first][0], offsets[last][1]) for first, last in pairs]
    total, start, end = max(spans)
    return context[start:end], total - min(first[0] + last[0] for first, last in zip(starts, ends, strict=True))


def squad_scores(answers, labels):
    from torchmetrics.functional.text import squad

    given = [{"id": str(key), "prediction_text": answer} for key, answer in enumerate(answers)]
    right = [{"id": str(key), "answers": {"text": texts or [""]}} for key, texts in enumerate(labels)]
    return {name: float(value) / 100 for name, value in squad(given, right).items()}


def tags_of(model, tokenizer, words):
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    with torch.no_grad():
        likeliest = model(**inputs).logits[0].argmax(dim=1).tolist()
    return [model.config.id2label[likeliest[inputs.word_to_tokens(word).start]] for word in range(len(words))]


def seqeval_scores(labels, predictions):
    from seqeval import metrics

    return {name: getattr(metrics, f"{name}_score")(labels, predictions) for name in ("precision", "recall", "f1")}


def scifact():
    folder = public_data("scifact")
    with gzip.open(folder / "corpus.jsonl.gz", "rt") as corpus, (folder / "queries.jsonl").open() as queries:
        documents, texts = (
            list(map(json.loads, corpus)),
            {each["_id"]: each["text"] for each in map(json.loads, queries)},
        )
    qrels = {}
    for query, key, grade in map(str.split, (folder / "qrels/test.tsv").read_text().splitlines()[1:]):
        qrels.setdefault(query, {})[key] = int(grade)
    return folder, documents, texts, qrels


# Each of these returns a job's params, and the metrics that it must give. `rows` is how many to take, or None for all.


def text_retrieval(scratch, rows):
    from sentence_transformers import SentenceTransformer

    _, corpus, queries, qrels = scifact()
    qrels = dict(list(qrels.items())[:rows])
    corpus = corpus[:rows] + [each for each in corpus[rows:] if any(each["_id"] in own for own in qrels.values())]
    folder = write_beir(scratch / "scifact", corpus, queries, qrels)
    expected = retrieval_scores(SentenceTransformer(EMBEDDER, device="cpu"), corpus, queries, qrels)
    return {"model": hub_model(EMBEDDER), "data": str(folder)}, expected


def sentence_similarity(scratch, rows):
    """SciFact's neighbouring claims are often alike. A pair's label is the share of words that both have."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    pairs = list(pairwise(scifact()[2].values()))[:rows]
    words = [({*first.split()}, {*second.split()}) for first, second in pairs]
    labels = [round(len(first & second) / len(first | second), 2) for first, second in words]
    found = EmbeddingSimilarityEvaluator(*zip(*pairs, strict=True), labels)(SentenceTransformer(EMBEDDER, device="cpu"))
    table = [{"sentence1": a, "sentence2": b, "score": label} for (a, b), label in zip(pairs, labels, strict=True)]
    params = {"model": hub_model(EMBEDDER), "data": write_rows(scratch / "pairs.jsonl", table)}
    return params, {name: found[f"{name}_cosine"] for name in ("spearman", "pearson")}


def question_answering(_, rows):
    name, file = "distilbert/distilbert-base-cased-distilled-squad", public_data("xquad/xquad.en.json")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = (each for article in json.loads(file.read_text())["data"] for each in article["paragraphs"])
    asked = [(question, each["context"]) for each in paragraphs for question in each["qas"]][:rows]
    answers = [answer_of(model, tokenizer, each["question"].lstrip(), context)[0] for each, context in asked]
    expected = squad_scores(answers, [[answer["text"] for answer in each["answers"]] for each, _ in asked])
    return {"model": hub_model(name), "data": str(file), "limit": rows}, expected


def token_classification(_, rows):
    name, file = "dslim/bert-base-NER", public_data("uner/en_ewt-ud-test.iob2")
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    blocks = file.read_text().strip().split("\n\n")[:rows]
    sentences = [[line.split("\t") for line in block.splitlines() if not line.startswith("#")] for block in blocks]
    predictions = [tags_of(model, tokenizer, [line[1] for line in lines]) for lines in sentences]
    predictions = [["O" if tag.endswith("MISC") else tag for tag in tags] for tags in predictions]
    expected = seqeval_scores([[line[2] for line in lines] for lines in sentences], predictions)
    types = {"types": ["PER", "ORG", "LOC"]}
    return {"model": hub_model(name), "data": str(file), "limit": rows, "task_args": types}, expected


def object_detection(_, rows):
    name, file = "facebook/detr-resnet-50", public_data("coco/instances.json")
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    document, detections = json.loads(file.read_text()), []
    document["images"] = document["images"][:rows]
    for entry in document["images"]:
        image = Image.open(file.parent / "images" / entry["file_name"]).convert("RGB")
        with torch.no_grad():
            output = model(**processor(image, return_tensors="pt"))
        [found] = processor.post_process_object_detection(output, 0, [image.size[::-1]])
        for score, label, (x, y, right, bottom) in zip(
            *(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True
        ):
            detections.append(
                {"image_id": entry["id"], "category_id": label, "score": score, "bbox": [x, y, right - x, bottom - y]}
            )
    return {"model": hub_model(name), "data": str(file), "limit": rows}, coco_scores(document, detections)


def automatic_speech_recognition(_, rows, name="facebook/wav2vec2-base-960h", **generation):
    import jiwer
    import soundfile

    folder, pipeline = (
        public_data("librispeech"),
        transformers.pipeline("automatic-speech-recognition", name, device="cpu"),
    )
    with (folder / "metadata.csv").open() as file:
        clips = list(csv.DictReader(file))[:rows]
    options = {"generate_kwargs": generation | {"num_beams": 1}} if generation else {}
    heard = [
        pipeline(soundfile.read(folder / each["file_name"], dtype="float32")[0], **options)["text"] for each in clips
    ]
    plain = jiwer.Compose(
        [jiwer.ToLowerCase(), jiwer.SubstituteRegexes({r"[^\w']|\B'|'\B": " ", " +": " "}), jiwer.Strip()]
    )
    texts = plain([each["text"] for each in clips]), plain(heard)
    params = {"model": hub_model(name), "data": str(folder), "limit": rows, "task_args": generation}
    return params, {"wer": jiwer.wer(*texts), "cer": jiwer.cer(*texts)}


def whisper(scratch, rows):
    return automatic_speech_recognition(scratch, rows, "openai/whisper-tiny", language="en")


CASES = {
    "text-retrieval": text_retrieval,
    "sentence-similarity": sentence_similarity,
    "question-answering": question_answering,
    "token-classification": token_classification,
    "object-detection": object_detection,
    "automatic-speech-recognition": automatic_speech_recognition,
    "automatic-speech-recognition with Whisper": whisper,
}
