"""A RunPod serverless endpoint, through REST v2."""
