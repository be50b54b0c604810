"""Create, call and delete a SageMaker endpoint. The scripts in `sagemaker/` run these."""
