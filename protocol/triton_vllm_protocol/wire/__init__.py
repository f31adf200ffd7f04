"""The serving side of the tensor protocol, which the backend and the gateway share."""
