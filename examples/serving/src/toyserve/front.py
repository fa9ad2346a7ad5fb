"""Takes a request's first token from a context worker, and the rest from a generation worker."""

import argparse
import itertools

from toyserve.wire import complete, serve


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--ctx", nargs="*", default=[], metavar="HOST:PORT")
    parser.add_argument("--gen", nargs="+", required=True, metavar="HOST:PORT")
    args = parser.parse_args()
    contexts, generators = itertools.cycle(args.ctx), itertools.cycle(args.gen)

    def generate(prompt, max_tokens):
        if args.ctx:
            yield from complete(next(contexts), prompt, 1)
        yield from complete(next(generators), prompt, max_tokens - bool(args.ctx))

    serve(args.host, args.port, generate)


if __name__ == "__main__":
    main()
