"""A SageMaker endpoint. The scripts in `sagemaker/` run the same code as the commands."""
