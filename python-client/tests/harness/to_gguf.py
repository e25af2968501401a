"""`to_gguf.py MODEL FILE` writes a SmolLM2 for llama.cpp, whose own converter needs PyTorch."""

import json
import sys
from pathlib import Path

import gguf
import numpy
from huggingface_hub import hf_hub_download


def download(name):
    return Path(hf_hub_download(sys.argv[1], name))


config, tokenizer, chat = (
    json.loads(download(f"{name}.json").read_text())
    for name in ["config", "tokenizer", "tokenizer_config"]
)
out = gguf.GGUFWriter(sys.argv[2], "llama")
out.add_block_count(config["num_hidden_layers"])
out.add_context_length(config["max_position_embeddings"])
out.add_embedding_length(config["hidden_size"])
out.add_feed_forward_length(config["intermediate_size"])
out.add_head_count(config["num_attention_heads"])
out.add_head_count_kv(config["num_key_value_heads"])
out.add_layer_norm_rms_eps(config["rms_norm_eps"])
out.add_rope_freq_base(config["rope_theta"])

vocabulary = tokenizer["model"]["vocab"]
special = {token["id"] for token in tokenizer["added_tokens"]}
kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
out.add_tokenizer_model("gpt2")
out.add_tokenizer_pre("smollm")
out.add_token_list(sorted(vocabulary, key=vocabulary.get))
out.add_token_types([kinds[index in special] for index in range(len(vocabulary))])
merges = tokenizer["model"]["merges"]
out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
out.add_bos_token_id(config["bos_token_id"])
out.add_eos_token_id(config["eos_token_id"])
out.add_add_bos_token(False)
out.add_chat_template(chat["chat_template"])

data = numpy.memmap(download("model.safetensors"), mode="r")
start = 8 + int.from_bytes(data[:8].tobytes(), "little")
tensors = json.loads(data[8:start].tobytes())
tensors.pop("__metadata__", None)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
half_head = config["hidden_size"] // config["num_attention_heads"] // 2
for name, about in tensors.items():
    assert about["dtype"] == "BF16"
    halves = numpy.asarray(data[start:][slice(*about["data_offsets"])]).view("uint16")
    weights = (halves.astype("uint32") << 16).view("float32").reshape(about["shape"])
    if "q_proj" in name or "k_proj" in name:
        # llama.cpp rotates neighbouring values of a head, not its two halves.
        heads = weights.reshape(-1, 2, half_head, weights.shape[1])
        weights = heads.swapaxes(1, 2).reshape(weights.shape)
    weights = weights.astype("float16") if weights.ndim == 2 else weights
    out.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
