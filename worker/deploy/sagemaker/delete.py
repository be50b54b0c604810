"""Delete an endpoint, its autoscaling, and the configs and models that deploy.py made for it."""

from worker.deploy.sagemaker import resources


def main() -> None:
    options = resources.parser(__doc__).parse_args()
    sagemaker = resources.client("sagemaker", options)
    if resources.describe_endpoint(sagemaker, options.name):
        sagemaker.delete_endpoint(EndpointName=options.name)
        print(f"Deleted endpoint {options.name}.")
    else:
        print(f"There is no endpoint {options.name}.")
    if resources.stop_autoscaling(
        resources.client("application-autoscaling", options), options.name
    ):
        print("Deleted its autoscaling.")
    resources.delete_versions(sagemaker, options.name)
    print(f"Kept: the image, S3 data and the log group /aws/sagemaker/Endpoints/{options.name}.")
