#!/bin/sh
# Trains an adapter on train.csv, serves it, and compares it with its base model on test.csv.
# It writes ./triage and ./triage.csv. PYTHON names a Python that has torch and peft.
# The tickets were written and labelled by a language model.
set -eu
here=$(dirname "$0")
template='Which team should handle this ticket: billing, delivery, account or defect? {ticket}'

"${PYTHON:-python}" "$here/train.py" "$here/train.csv" triage --template "$template" --expected team
llm-client --local triage --compare -l triage --chat --template "$template" \
    --input-prompts "$here/test.csv" --results-file triage.csv \
    --labels billing,delivery,account,defect --expected team
