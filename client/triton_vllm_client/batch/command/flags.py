"""The command line. Nothing slow is imported here, so that `--help` appears at once."""

import argparse
import csv
import functools
import io
import shlex
from typing import Final

from triton_vllm_client.batch import LEAST_CONCURRENCY
from triton_vllm_client.connection_flags import add_connection_flags
from triton_vllm_protocol.flags import ShowVersion, real, whole

_EXAMPLES: Final = """\
examples:
  llm-client --local --chat --prompt 'Why is the sky blue?'
  llm-client --local --repl
  llm-client --input-prompts prompts.txt --results-file results.txt
  llm-client --input-prompts reviews.csv --results-file labels.csv --chat \\
      --template 'Is this review good or bad? {body}' --labels good,bad --expected verdict
  llm-client --input-prompts reviews.csv --results-file labels.csv --chat \\
      --template 'Classify this review: {body}' --json-schema schema.json --resume
  llm-client --input-prompts reviews.csv --results-file labels.csv \\
      --retry-failed --max-tokens 400
  llm-client --input-prompts openai-batch.jsonl --results-file output.jsonl
  llm-client --local ./weights --local-args='--lora sql=./sql' -l sql
  llm-client -u gpu1:8001,gpu2:8001 -l sql -l legal --results-file compared.jsonl

exit status: 0 every row succeeded, 1 a row or the job failed, 2 bad flags, 128+N signal N
"""
_NOT_FOR_A_CHAT: Final = (
    *("results_file", "template", "json_schema", "expected", "compare", "dry_run", "estimate"),
    *("embed", "score", "classify", "labels", "transcribe", "resume", "retry_failed"),
)


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    """A flag that shapes answers is None unless given: `JobSettings` holds its default."""
    parser = argparse.ArgumentParser(
        prog="llm-client",
        usage="%(prog)s [--input-prompts FILE | --prompt TEXT] [--results-file FILE] [options]",
        description="Run a model over a file of prompts. An interrupted job can be resumed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=ShowVersion)
    for add_group in (_input, _prompts, _answers, _tasks, _results, _running, _server):
        add_group(parser)
    add_connection_flags(parser)
    args = parser.parse_args(argv)
    if args.local is None and args.local_args:
        parser.error("--local-args needs --local")
    if args.local is not None and args.url:
        parser.error("--local starts its own server, so it takes no --url")
    if (args.dry_run or args.estimate) and args.retry_failed:
        parser.error("--dry-run and --estimate go by the whole input, and take no --retry-failed")
    if args.repl and (unused := next(filter(vars(args).get, _NOT_FOR_A_CHAT), None)):
        parser.error(f"--repl takes no --{unused.replace('_', '-')}")
    if args.repl and len(args.lora_name or ()) > 1:
        parser.error("--repl takes one --lora-name")
    if args.overwrite and (args.resume or args.retry_failed):
        parser.error("--overwrite starts afresh, so it takes no --resume or --retry-failed")
    if args.results_file == "":
        parser.error("--results-file is empty")
    if args.prompt is not None and not args.prompt.strip():
        parser.error("--prompt is empty")
    return args


# fmt: off
def _input(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--input-prompts", metavar="FILE", nargs="+", default=["prompts.txt"],
        help="text, .jsonl, .json, .csv, .tsv, .parquet or .xlsx, also as .gz or .zst; a folder "
        "or pattern of them; or - for standard input (default: prompts.txt)")
    source.add_argument("--prompt", metavar="TEXT", help="ask one question and print the answer")
    source.add_argument("--repl", action="store_true", help="chat in the terminal")
    group.add_argument("--input-format",
        choices=("text", "jsonl", "csv", "tsv", "parquet", "xlsx"),
        help="(default: by the extension, else text)")
    group.add_argument("--sheet", metavar="NAME",
        help="of a workbook (default: the first that has the needed columns)")
    group.add_argument("--all-cells", action="store_true",
        help="read hidden rows too, and a merged cell in its first row only")
    group.add_argument("--encoding", metavar="NAME", type=_encoding,
        help="(default: by the content)")
    group.add_argument("--limit", metavar="N", type=whole(1, 2**62),
        help="read only the first N rows")


def _prompts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    add("--template", metavar="TEXT",
        help="build each prompt from columns, as in '{meta.title}: {turns[0]}' (default: {prompt})")
    add("--chat", action="store_true", default=None, help="use the model's chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--image-column", metavar="NAME",
        help="the column with a row's picture; '' for none (default: image)")
    add("--iterations", metavar="N", type=whole(1, 10**9),
        help="go through the input N times (default: 1)")


def _answers(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("answers").add_argument
    add("-m", "--model", metavar="NAME",
        help="the model's name in Triton (default: vllm_model, or the only one that fits; "
        "for batch lines, their own)")
    add("-l", "--lora-name", metavar="NAME", action="append",
        help="an adapter; repeat it to compare several with the base model")
    add("--compare", action="store_true", default=None,
        help="run the base model beside a single adapter")
    add("--temperature", metavar="X", help="(default: 0.1)")
    add("--top-p", metavar="X", help="(default: 0.95)")
    add("--max-tokens", metavar="N", help="(default: 100)")
    add("--sampling-parameters", metavar="JSON", help='any other field, as in \'{"seed": 7}\'')
    add("--json-schema", metavar="FILE", help="constrain and validate each answer")


def _tasks(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("other tasks").add_mutually_exclusive_group()
    add = functools.partial(group.add_argument, action="store_true", default=None)
    add("--embed", help="write each prompt's vector")
    add("--score", help="write how well each row's `document` fits its `query`")
    add("--classify", help="write each prompt's label and its probability")
    group.add_argument("--labels", metavar="A,B,C", type=_labels,
        help="write how likely each of these is to be the answer, and the likeliest")
    add("--transcribe", help="write what is said in each row's `audio`")


def _results(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("results").add_argument
    add("--results-file", metavar="FILE",
        help="text, .jsonl, .csv, .parquet or .xlsx; - is standard output (default: results.txt)")
    add("--results-format", choices=("text", "jsonl", "csv", "parquet", "xlsx"),
        help="(default: by the extension, else text)")
    add("--exclude-inputs-in-outputs", action="store_true", default=None,
        help="leave the prompts out of the text format")
    add("--expected", metavar="[FIELD=]COLUMN", action="append", default=[],
        help="score the answers, or a field of their schema, against this column (repeatable)")
    add("--offset", metavar="N", type=whole(-(2**53), 2**53),
        help="added to row and request ids (default: 0)")
    add("--resume", action="store_true", help="continue an interrupted job, or else start it")
    add("--overwrite", action="store_true",
        help="replace what is in the results file (default: set it aside under a numbered name)")
    add("--retry-failed", action="store_true",
        help="redo the failed rows, with the recorded settings and any new ones")


def _running(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    add = group.add_mutually_exclusive_group().add_argument
    add("--dry-run", action="store_true",
        help="show a few prompts, or all with -v, count their tokens, and stop")
    add("--estimate", action="store_true", help="run a sample, and give the job's tokens and time")
    add = group.add_argument
    add("-s", "--streaming-mode", action="store_true",
        help="receive every token at once, and show live text on a terminal")
    add("-v", "--verbose", action="store_true", help="print each result as it completes")
    add("--interactive", action="store_true",
        help="take equal turns with other callers (default: yield to them, as background work)")
    add("--concurrency", metavar="N", type=whole(1, 65_536),
        help=f"rows open at a time (default: {LEAST_CONCURRENCY}, or twice what the server runs)")
    add("-t", "--stream-timeout", metavar="SECONDS", type=real(0, 1e9),
        help="for the whole run; rows unfinished by then fail (default: none)")
    add("--max-wait", metavar="SECONDS", type=real(0, 1e9), default=300.0,
        help="how long to wait out a restart or overload (default: 300)")


def _server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("-u", "--url", metavar="HOST:PORT",
        help="Triton's gRPC address, or several with commas (default: localhost:8001)")
    add("--local", metavar="MODEL", nargs="?", const="",
        help="start a private server for this job, with a Hugging Face id or folder "
        "(default: llm-server's)")
    add("--local-args", metavar="'ARGS'", type=_words, default=[],
        help="more flags for that llm-server")
# fmt: on


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return name


def _labels(text: str) -> list[str]:
    """A label with a comma goes in double quotes."""
    lines = csv.reader(text.splitlines(), skipinitialspace=True)
    return [label.strip() for line in lines for label in line]


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
