"""A platform plug-in on which vLLM's ordinary wheel serves MLA with no GPU. It knows nothing of mixed-mla."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has only CUDA's."""

    def is_sleep_mode_available(self):
        """Only so that the flag reaches a back end."""
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """The CPU platform ignores --attention-backend. This asks the back end as CUDA's does."""
        backend = selected_backend.get_class()
        asked = attn_selector_config._asdict()
        assert not backend.validate_configuration(device_capability=DeviceCapability(9, 0), **asked)
        return ".".join(backend.full_cls_name())

    @classmethod
    def check_and_update_config(cls, config):
        """The CPU platform turns chunked prefill and the prefix cache off for MLA."""
        scheduler, cache = config.scheduler_config, config.cache_config
        budget, size = scheduler.max_num_batched_tokens, cache.block_size
        super().check_and_update_config(config)
        scheduler.enable_chunked_prefill = cache.enable_prefix_caching = True
        scheduler.max_num_batched_tokens, cache.block_size = budget, size
        config.compilation_config.custom_ops[:] = ["none"]
        config.parallel_config.worker_cls = "cpu_worker.Worker"
