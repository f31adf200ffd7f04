"""For a model without a carrier: NVIDIA's backend, or an ensemble."""
