"""Whisper and SmolVLM on the real engine, against transformers."""

import base64
import shutil

import openai
import pytest
from aiohttp import web
from huggingface_hub import InferenceClient

from tests.harness import bodies, models, sounds
from tests.harness.processes import ROOT
from tests.harness.queue import events, streamed_text
from tests.harness.server import LoopbackServer
from tests.harness.sounds import ENGLISH, GERMAN, RATE, encoded, samples
from tests.harness.task_examples import run_example

pytestmark = pytest.mark.engine

WHISPER, SEEING_MODEL = "openai/whisper-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"


def said_twice():
    """A file in which the second time is past 30 s."""
    import numpy

    said = samples(ENGLISH)
    sound = numpy.concatenate([said, numpy.zeros(26 * RATE, "float32"), said])
    return encoded(sound, "wav", "pcm_s16le")


@pytest.fixture(scope="module")
def heard():
    """What transformers makes of each recording."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(models.snapshot(WHISPER))
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(models.snapshot(WHISPER))

    def hear(path, **options):
        features = processor(samples(path), sampling_rate=RATE, return_tensors="pt")
        ids = model.generate(**features, **options)
        return processor.decode(ids[0], skip_special_tokens=True)

    return {"english": hear(ENGLISH), "translated": hear(GERMAN, language="de", task="translate")}


class TestSpeechOverHttp:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, workers):
        limits = {"VLLM_MAX_AUDIO_DECODE_DURATION_S": 50, "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": 2}
        with workers.http({"MODEL_NAME": WHISPER, "MAX_MEDIA_BYTES": 6_000_000} | limits) as server:
            server.audio = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").audio
            yield server

    def test_the_openai_client(self, server, heard, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        shutil.copy(ENGLISH, "speech.ogg")
        assert run_example("Speech", server.url) == heard["english"]
        text = server.audio.translations.create(
            model="whisper-1", file=GERMAN, response_format="text", extra_body={"language": "de"}
        )
        assert text == heard["translated"]

    @pytest.mark.parametrize("kind", [("mp3", "mp3", 44_100), ("webm", "libopus", 48_000)])
    def test_compressed_files(self, server, kind):
        file = encoded(samples(ENGLISH), *kind)
        answer = server.audio.transcriptions.create(model=WHISPER, file=file, language="en")
        assert "very nice today" in answer.text

    @pytest.mark.contract
    @pytest.mark.parametrize(
        "make",
        [
            lambda sound: encoded(sound, "ipod", "alac"),
            lambda sound: encoded(sound * 0, "mp3", "mp3") + encoded(sound, "mp3", "mp3"),
            lambda sound: sounds.without_its_length(encoded(sound, "wav", "pcm_s16le")),
            sounds.with_nan,
        ],
        ids=["ALAC", "joined MP3", "no length", "NaN"],
    )
    def test_odd_files(self, server, make):
        file = make(samples(ENGLISH))
        answer = server.audio.transcriptions.create(model=WHISPER, file=file, language="en")
        assert "very nice today" in answer.text

    @pytest.mark.contract
    def test_verbose_json_keeps_the_text_that_a_limit_cuts(self, server, heard):
        answer = server.audio.transcriptions.create(
            model=WHISPER,
            file=ENGLISH,
            language="en",
            response_format="verbose_json",
            extra_body={"max_completion_tokens": 3},
        )
        assert answer.text.split()[:2] == heard["english"].split()[:2]
        assert answer.segments[-1].end <= len(samples(ENGLISH)) / RATE

    @pytest.mark.contract
    def test_an_upload_cannot_name_a_file(self, server):
        playlist = f"ffconcat version 1.0\nfile {ENGLISH.relative_to(ROOT)}\n"
        answer = server.http.post("/v1/audio/transcriptions", files={"file": ("a", playlist)})
        assert (answer.status_code, "Send WAV" in answer.text) == (400, True)

    @pytest.mark.contract
    def test_audio_is_admitted_by_its_decoded_size(self, server):
        answer = server.http.post("/v1/audio/transcriptions", files={"file": sounds.silence(49)})
        assert (answer.status_code, "MAX_MEDIA_BYTES" in answer.text) == (400, True)

    def test_a_field_without_effect_is_named(self, server):
        fields = {"language": "en", "max_tokens": "2", "diarize": "true"}
        files = {"file": ENGLISH.read_bytes()}
        answer = server.http.post("/v1/audio/transcriptions", files=files, data=fields)
        assert answer.headers["x-ignored-parameters"] == "diarize"
        assert len(answer.json()["text"].split()) <= 2

    def test_no_body_gives_a_500(self, server):
        assert bodies.servers_faults(server.http, bodies.SPEECH, 12) == []

    def test_a_stream_has_the_events_that_the_openai_client_knows(self, server, heard):
        create = server.audio.transcriptions.create
        *parts, last = create(model=WHISPER, file=ENGLISH, stream=True)
        assert {part.type for part in parts} == {"transcript.text.delta"}
        assert "".join(part.delta for part in parts) == heard["english"]
        assert (last.type, last.text) == ("transcript.text.done", heard["english"])
        *_, last = create(model=WHISPER, file=said_twice(), language="en", stream=True)
        assert last.text.count("very nice today") == 2

    def test_past_30_seconds(self, server):
        answer = server.audio.transcriptions.create(
            model=WHISPER, file=said_twice(), language="en", response_format="verbose_json"
        )
        late = "".join(segment.text for segment in answer.segments if segment.end > 31)
        assert (answer.text.count("very nice today"), late.count("very nice today")) == (2, 1)

    def test_a_bare_file(self, server, heard):
        found = InferenceClient(server.url).automatic_speech_recognition(ENGLISH.read_bytes())
        assert found.text == heard["english"]
        headers = {
            "content-type": "audio/x-audio",
            "x-amzn-sagemaker-custom-attributes": "language=de,task=translate",
        }
        answer = server.http.post("/invocations", content=GERMAN.read_bytes(), headers=headers)
        assert answer.json()["text"] == heard["translated"]

    def test_bad_audio_is_refused_with_the_cause(self, server):
        import numpy

        for content, words in (
            (encoded(numpy.zeros(51 * RATE, "float32"), "flac", "flac"), "DECODE_DURATION_S"),
            (bytes(3 * 2**20), "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB"),
            (b"no sound at all", "audio"),
            (b"", "no audio"),
        ):
            answer = server.http.post("/v1/audio/transcriptions", files={"file": ("a", content)})
            assert (answer.status_code, words in answer.text) == (400, True), answer.text


class Recordings(LoopbackServer):
    async def handle(self, request):
        return web.Response(body=GERMAN.read_bytes())


def test_speech_in_jobs(workers, heard):
    env = {"MODEL_NAME": WHISPER, "ALLOWED_MEDIA_NETWORKS": "127.0.0.1/32"}
    english = base64.b64encode(ENGLISH.read_bytes()).decode()
    routed = {"openai_route": "/v1/audio/transcriptions", "openai_input": {"file": english}}
    with (
        Recordings() as allowed,
        Recordings("127.0.0.2") as private,
        workers.queue(env) as queue,
    ):
        for job in ({"audio": english}, routed):
            assert [one["text"] for one in queue.submit(job).output()] == [heard["english"]]
        job = {"audio": allowed.url, "translate": True, "language": "de"}
        assert queue.submit(job).output() == [{"text": heard["translated"]}]
        chunks = queue.submit(job | {"stream": True}).output()
        assert streamed_text(chunks) == heard["translated"]
        assert events(chunks)[-1]["text"] == heard["translated"]
        assert "ALLOWED_MEDIA_NETWORKS" in queue.submit({"audio": private.url}).error()["message"]


def test_the_manuals_image_and_structured_output(workers, tmp_path, monkeypatch):
    import transformers
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    (picture := Image.new("RGB", (64, 64), "red")).save("picture.png")
    folder = models.snapshot(SEEING_MODEL)
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "What colour is this picture?"}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    given = processor(text=prompt, images=[picture], return_tensors="pt")
    ids = models.load(folder)[0].generate(**given, max_new_tokens=12, do_sample=False)
    expected = processor.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
    assert "red" in expected.lower()
    # One tile in place of seventeen, which would take a CPU a minute.
    env = {"MODEL_NAME": SEEING_MODEL, "MM_PROCESSOR_KWARGS": '{"do_image_splitting": false}'}
    with workers.http(env) as server:
        assert run_example("Images", server.url) == expected
        assert run_example("Structured output", server.url)["colour"] in ("red", "green", "blue")
