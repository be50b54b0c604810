"""Where requests come from: the RunPod queue, one local job, or HTTP."""
