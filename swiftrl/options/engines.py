"""Checks on vLLM's flags, and the URLs of its servers."""

from urllib.parse import urlsplit

from swiftrl.errors import UserError, require
from swiftrl.options.options import Options

MAX_LORA_RANK = 512


def check_engine(options: Options) -> None:
    require(
        not options.async_generate or options.engine == "server",
        "--async_generate needs an engine with GPUs of its own. Start `swiftrl rollout`, and add "
        "`--use_vllm true --vllm_mode server`.",
    )
    require(
        options.engine != "colocate" or options.world_size % options.vllm_tensor_parallel_size == 0,
        f"--vllm_tensor_parallel_size {options.vllm_tensor_parallel_size} does not divide the {options.world_size} "
        "processes. Change it, or NPROC_PER_NODE.",
    )
    if options.engine and options.vllm_enable_lora:
        require(
            options.has_adapters and not options.use_dora and options.lora_rank <= MAX_LORA_RANK,
            f"--vllm_enable_lora takes plain LoRA of rank up to {MAX_LORA_RANK}. Leave it out to send merged weights.",
        )
    if options.engine == "server":
        require(
            len(options.vllm_server_group_port) in (0, len(server_urls(options))),
            "--vllm_server_group_port needs one port for each server.",
        )


def server_urls(options: Options) -> list[str]:
    hosts, ports = options.vllm_server_host or ["127.0.0.1"], options.vllm_server_port
    if not (urls := options.vllm_server_base_url):
        count = max(len(hosts), len(ports))
        require({len(hosts), len(ports)} <= {1, count}, "--vllm_server_port needs one port, or one for each host.")
        hosts = [f"[{host}]" if host.count(":") > 1 and "[" not in host else host for host in hosts]
        urls = [f"http://{hosts[index % len(hosts)]}:{ports[index % len(ports)]}" for index in range(count)]
    urls = [_checked(url) for url in urls]
    require(len(set(urls)) == len(urls), "a vLLM server is named twice. Give each once.")
    return urls


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url)
        require(not parts.username, "a server's URL may hold no password. Set VLLM_API_KEY.")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    except ValueError:
        pass
    raise UserError(f"{url} is not a server's address. Give a bare host and a port, or a URL like http://node1:8000.")
