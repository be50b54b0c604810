"""Deploy, call and delete a RunPod serverless endpoint, through version 2 of RunPod's REST API."""
