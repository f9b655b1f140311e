"""sentence-transformers' models: a transformers model, and then pooling and other modules."""

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import assert_same_weights
from tests.support.models import dense_twin, save_with_tokenizer, tiny_model
from tests.support.numerics import assert_equal, relative_error

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
SENTENCES = ["A cat sat.", "Blocks of sixteen values share a scale."]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


def saved(model, folder):
    save_with_tokenizer(model, folder)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="~").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def dense(library, tmp_path):
    """The folder of an embedding model that ends in a projection."""
    model = library.SentenceTransformer(saved(transformers.BertModel(tiny_model("bert").config), tmp_path / "bert"))
    model.append(library.sentence_transformer.modules.Dense(64, 32))
    model.save(str(tmp_path / "dense"), create_model_card=False)
    return str(tmp_path / "dense")


def embedded(model):
    return model.encode(SENTENCES, convert_to_tensor=True)


def test_an_embedding_model_converts_saves_and_loads(library, dense, out):
    model = library.SentenceTransformer(dense)
    before = embedded(model)
    mx.convert(model, "nvfp4")
    assert relative_error(embedded(model), embedded(dense_twin(model))) < relative_error(embedded(model), before) / 100
    model.save(str(out), create_model_card=False)
    again = library.SentenceTransformer(str(out))
    assert_same_weights(again, model)
    assert_equal(embedded(again), embedded(model))


def test_quantizing_at_load_or_streaming_gives_the_same(library, dense, out):
    from mxtensor.integrations.transformers import MXTensorConfig

    expected = library.SentenceTransformer(dense)
    mx.convert(expected, "mxfp4")
    loaded = library.SentenceTransformer(dense, model_kwargs={"quantization_config": MXTensorConfig("mxfp4")})
    assert_same_weights(loaded, expected)
    mx.quantize_checkpoint(dense, out, "mxfp4")
    assert_same_weights(library.SentenceTransformer(str(out)), expected)


def test_a_cross_encoder(library, tmp_path, out):
    config = tiny_model("bert").config
    config.num_labels = 1
    model = library.CrossEncoder(saved(transformers.BertForSequenceClassification(config), tmp_path / "bert"))
    mx.convert(model, "nvfp4")
    model.save_pretrained(str(out), create_model_card=False)
    again = library.CrossEncoder(str(out))
    assert_same_weights(again, model)
    assert_equal(*(torch.as_tensor(each.predict([SENTENCES])) for each in (again, model)))
