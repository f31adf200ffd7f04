"""Copy a one-layer model with its layer doubled. Runs in the server's runtime: SOURCE TARGET."""

import json
import shutil
import sys
from pathlib import Path

from safetensors.numpy import load_file, save_file

folder = Path(shutil.copytree(sys.argv[1], sys.argv[2]))
weights = load_file(folder / "model.safetensors")
weights |= {name.replace("layers.0.", "layers.1."): each.copy() for name, each in weights.items()}
save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
config = json.loads((folder / "config.json").read_text())
(folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
