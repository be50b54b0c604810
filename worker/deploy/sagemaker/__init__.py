"""Deploy, call and delete a SageMaker endpoint. The scripts in `sagemaker/` also run this code."""
