"""What the tests and benchmarks share: models, servers, a plain client and reference answers."""

import os
import tempfile

# No gateway that is started from here may reach the user's own database.
_scratch = tempfile.TemporaryDirectory(prefix="triton-vllm-database-")
os.environ["TRITON_VLLM_DATABASE"] = os.path.join(_scratch.name, "gateway.db")
