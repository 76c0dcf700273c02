"""The sizes that `hetccl advise` reads from a configuration, against the model that it builds."""

import pytest
import torch
import transformers

from hetccl.advice.model import read_model


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "mixtral", "gemma2", "gpt2", "phi3"])
def test_the_parameter_count_is_that_of_transformers(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        want = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert read_model(str(tmp_path)).parameters == pytest.approx(want, rel=0.01)
