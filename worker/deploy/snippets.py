"""Write example client code for a new endpoint, from the test request that it has answered."""

from worker.deploy import answers
from worker.deploy.answers import Answered

_OPENAI_CALLS = {
    answers.CHAT: ("chat.completions", "choices[0].message.content"),
    answers.COMPLETIONS: ("completions", "choices[0].text"),
    answers.EMBEDDINGS: ("embeddings", "data[0].embedding"),
}
_COLD_START = "# While a worker starts, RunPod ends a waiting call after about 100 s.\n"
_COLD_RETRIES = 18  # Half an hour.


def runpod(base_url: str, job_url: str | None, model: str, asked: Answered) -> str:
    """Return Python code that sends the request `asked` to a RunPod endpoint.

    `base_url` is the URL before `/v1`. `job_url` runs a job, and is None for a load balancer.
    """
    if asked.route in _OPENAI_CALLS:
        call, field = _OPENAI_CALLS[asked.route]
        arguments = "".join(f"    {k}={v!r},\n" for k, v in {"model": model, **asked.body}.items())
        return (
            "import os\nfrom openai import OpenAI\n\n"
            f"url = {base_url + '/v1'!r}\n"
            f"key = os.environ['RUNPOD_API_KEY']\n{_COLD_START}"
            f"client = OpenAI(base_url=url, api_key=key, max_retries={_COLD_RETRIES})\n"
            f"answer = client.{call}.create(\n{arguments})\n"
            f"print(answer.{field})"
        )
    start = (
        "import os\nimport time\nimport requests\n\n"
        "headers = {'Authorization': 'Bearer ' + os.environ['RUNPOD_API_KEY']}\n"
        f"{_body(asked)}\n"
    )
    if not job_url:
        return (
            f"{start}url = {base_url + str(asked.route)!r}\n{_COLD_START}"
            f"for _ in range({_COLD_RETRIES}):\n"
            "    answer = requests.post(url, json=body, headers=headers)\n"
            "    if answer.status_code < 502:\n        break\n    time.sleep(1)\n"
            "print(answer.json())"
        )
    return (
        f"{start}url = {job_url.rpartition('/')[0]!r}\n"
        f"job = {{'input': {{'route': {asked.route!r}, 'body': body}}}}\n"
        "job = requests.post(url + '/run', json=job, headers=headers).json()\n"
        "while job['status'] in ('IN_QUEUE', 'IN_PROGRESS'):\n    time.sleep(1)\n"
        "    job = requests.get(url + '/status/' + job['id'], headers=headers).json()\n"
        "print(job)"
    )


def sagemaker(region: str, target: dict[str, str], folder: str | None, asked: Answered) -> str:
    """Return Python code that sends the request `asked` to a SageMaker endpoint.

    `target` names the endpoint and its component. `folder` is an asynchronous endpoint's S3 prefix.
    """
    request = target | {"ContentType": "application/json"}
    if asked.route not in _OPENAI_CALLS:
        request["CustomAttributes"] = f"route={asked.route}"
    arguments = "".join(f"    {name}={value!r},\n" for name, value in request.items())
    start = (
        "import json\nimport boto3\n\n"
        f"runtime = boto3.client('sagemaker-runtime', {region!r})\n"
        f"{_body(asked)}\n"
    )
    if not folder:
        return (
            f"{start}answer = runtime.invoke_endpoint(\n{arguments}    Body=json.dumps(body),\n)\n"
            "print(json.load(answer['Body']))"
        )
    bucket, _, key = f"{folder}/input/question.json".removeprefix("s3://").partition("/")
    return (
        f"{start}s3 = boto3.client('s3', {region!r})\n"
        f"s3.put_object(Bucket={bucket!r}, Key={key!r}, Body=json.dumps(body))\n"
        f"call = runtime.invoke_endpoint_async(\n{arguments}"
        f"    InputLocation={f's3://{bucket}/{key}'!r},\n    InvocationTimeoutSeconds=3600,\n)\n"
        f"where = {{'Bucket': {bucket!r}, 'Key': call['OutputLocation'].split('/', 3)[3]}}\n"
        "s3.get_waiter('object_exists').wait(**where, WaiterConfig={'MaxAttempts': 720})\n"
        "print(json.load(s3.get_object(**where)['Body']))"
    )


def _body(asked: Answered) -> str:
    """Return the lines of code that define `body`."""
    if asked.route == answers.SPEECH:
        read = "import base64\nsound = open('speech.wav', 'rb').read()\n"
        return read + "body = {'file': base64.b64encode(sound).decode()}"
    return f"body = {asked.body!r}"
