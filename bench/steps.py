"""Times whole training steps against transformers and against the machine's peak FLOP/s."""

from collections.abc import Callable
from functools import partial

from arguments import parser_for
from contenders import EXPERT_PATHS, Timing, best_of_repeats, time_moiety, time_peer
from machine import describe_machine, measure_limit
from workload import Workload, load_all_workloads

# The values of transformers' attn_implementation to time. Its gpt_oss has no sdpa, and with values
# narrower than keys sdpa has no fused CPU kernel, so that eager may be faster.
ATTENTION_PATHS = {"gpt_oss": ["eager"], "deepseek_v3": ["sdpa", "eager"]}


def peers(workload: Workload, threads: int) -> dict[str, Callable[[], Timing]]:
    return {
        f"{experts}, {attention}": partial(time_peer, workload, experts, threads, "fp32", attention)
        for experts in EXPERT_PATHS
        for attention in ATTENTION_PATHS.get(workload.model_type, ["sdpa"])
    }


def table_row(workload: Workload, best: dict[str, Timing], limit: float) -> str:
    path = max(best.keys() - {"moiety"}, key=lambda name: best[name].tokens_per_s)
    ours, peer = best["moiety"], best[path]
    mfu_per_rate = workload.flops_per_token / (limit * 1e9)
    cells = [
        workload.name,
        f"{ours.tokens_per_s:,.0f}",
        f"{peer.tokens_per_s:,.0f} ({path})",
        f"{ours.tokens_per_s / peer.tokens_per_s:.2f}",
        f"{ours.tokens_per_s * mfu_per_rate:.0%} / {peer.tokens_per_s * mfu_per_rate:.0%}",
        f"{ours.peak_mb:,.0f} / {peer.peak_mb:,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    workloads = load_all_workloads()
    args = parser_for(__doc__, workloads, threads=2).parse_args()

    moiety = args.build / "moiety"
    limit, results = 0.0, []
    for workload in (workloads[name] for name in args.names or workloads):
        limit = max(limit, measure_limit(args.build / "fma_limit", args.threads))
        threads = [f"parallel.threads={args.threads}"]
        contenders: dict[str, Callable[[], Timing]] = {
            "moiety": partial(time_moiety, workload, [str(moiety)], threads),
            **peers(workload, args.threads),
        }
        results.append((workload, best_of_repeats(workload.name, contenders, args.repeats)))

    print(f"{describe_machine(moiety, args.threads)}; peak {limit:.0f} GFLOP/s\n")
    print("| workload | moiety, tokens/s | transformers | ratio | MFU | peak MiB |")
    print("|---|---|---|---|---|---|")
    for workload, best in results:
        print(table_row(workload, best, limit))


if __name__ == "__main__":
    main()
