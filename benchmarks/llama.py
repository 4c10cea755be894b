"""llama.cpp as a peer. It gets a model's weights but no tokenizer, and its time has no choice of a token in it."""

import ctypes
import tempfile

import gguf
import llama_cpp
import torch

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
    "vocab_size": "vocab_size",
}
_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def _export(model, path, form):
    """Matrices are quantised to a `form`, if any. 16-bit ones become float16, which is faster there than bfloat16."""
    writer, config = gguf.GGUFWriter(path, "llama"), model.config.to_dict() | model.config.rope_parameters
    for theirs, ours in _SIZES.items():
        getattr(writer, f"add_{theirs}")(config[ours])
    writer.add_tokenizer_model("none")
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in model.named_parameters():
        values = weight.detach().half() if weight.itemsize == 2 and weight.dim() > 1 else weight.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not the halves of a head
            values = values.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[form] if form and weight.dim() > 1 else None
        data = gguf.quants.quantize(values.numpy(), kind) if kind else values.numpy()
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", data, raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def decoder(model, tokens, prompt_length, form=None):
    """A call that takes in the prompt, then the other tokens one by one, and returns the logits that follow them."""
    llama_cpp.llama_log_set(_QUIET, None)
    llama_cpp.llama_backend_init()
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        _export(model, file.name, form)
        loaded = llama_cpp.llama_model_load_from_file(file.name.encode(), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    settings.n_ctx = max(settings.n_ctx, 2 * len(tokens))
    context = llama_cpp.llama_init_from_model(loaded, settings)
    parts = [tokens[:prompt_length], *([token] for token in tokens[prompt_length:])]
    batches = [(llama_cpp.llama_token * len(part))(*part) for part in parts]

    def call():
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        for batch in batches:
            assert not llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(batch, len(batch)))
        logits = ctypes.string_at(llama_cpp.llama_get_logits_ith(context, -1), 4 * model.config.vocab_size)
        return torch.frombuffer(bytearray(logits), dtype=torch.float32)

    return call
