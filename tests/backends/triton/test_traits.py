"""What the back end says of its formats is what their descriptions say, and is all in the compile key."""

import sys
from dataclasses import replace
from importlib.util import module_from_spec
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton
from assembly import shape_for

from mixed_mla import formats
from mixed_mla.backends import contract
from mixed_mla.backends import triton as backend
from mixed_mla.backends.triton import SERVES, jit, launch, shapes, sinks
from mixed_mla.backends.triton.elements import ELEMENTS
from mixed_mla.backends.triton.formats import TRAITS
from mixed_mla.formats import elements
from mixed_mla.formats.int6 import INT6


def test_what_is_served_is_known_without_importing_triton():
    hidden = [name for name in sys.modules if name.startswith(("triton", f"{backend.__name__}."))]
    fresh = module_from_spec(backend.__spec__)
    with mock.patch.dict(sys.modules, dict.fromkeys(hidden)):
        fresh.__spec__.loader.exec_module(fresh)
    assert fresh.SERVES.formats == tuple(TRAITS)


def test_the_largest_scales_are_those_that_are_served():
    largest = {}
    for name, traits in TRAITS.items():
        if traits.largest_scale is not None:
            code = torch.tensor([[traits.largest_scale]], dtype=torch.uint8)
            largest[name] = formats.FORMATS[name].blocks.scale.decode(code, torch.float64).item()
    assert largest == SERVES.largest_scale


def test_the_largest_sink_is_the_contracts():
    assert sinks.LARGEST_SINK.value == contract.LARGEST_SINK


def test_each_card_has_tiles_for_each_width_that_is_served():
    for tilings in shapes.TILINGS.values():
        assert set(tilings) == {widths.latent for widths in SERVES.widths}


@pytest.mark.parametrize("name", TRAITS)
def test_a_formats_traits_agree_with_its_description(name):
    traits, format = TRAITS[name], formats.FORMATS[name]
    assert traits.element is ELEMENTS[format.element.name]
    assert traits.rotary is (format.rotary and ELEMENTS[format.rotary.name])
    assert traits.scale is (format.blocks and ELEMENTS[format.blocks.scale.name])
    assert traits.tail == format.tail
    assert traits.one_scale == format.one_scale
    assert traits.block == (format.blocks.size if format.blocks else 0)


def test_the_elements_agree_with_their_descriptions():
    described = {x.name: x for x in vars(elements).values() if isinstance(x, elements.Element)}
    described |= {x.name: x for x in (INT6.element, INT6.blocks.scale)}
    assert all(own.bits == described[name].bits for name, own in ELEMENTS.items())
    assert set(SERVES.queries) <= set(launch.ELEMENT_OF)
    for dtype, own in launch.ELEMENT_OF.items():
        assert described[own.name].dtype == dtype
        assert torch.finfo(dtype).eps == 2.0**-own.mantissa_bits
        assert (torch.finfo(dtype).max > 2.0**127) == own.full_range


def key_of(shape):
    return jit.Constants(shape).cache_key


def test_the_compile_key_holds_the_widths_and_no_address():
    shape = shape_for("sm_90", "mxfp4")
    assert len({key_of(x) for x in (shape, replace(shape, latent=256), replace(shape, rotary=32))}) == 3
    traits = replace(shape.format, element=replace(shape.format.element), decoder_on=lambda _: shape.decoder)
    assert key_of(replace(shape, format=traits)) == key_of(shape)


@pytest.mark.parametrize("owner", ["format", "decoder"])
def test_the_compile_key_changes_with_a_formats_code(owner):
    """Triton does not see the functions that a kernel reaches through its constant."""
    shape = shape_for("sm_90", "mxfp4")

    def key_with(line):
        function = triton.jit((shape.format.load_scales if owner == "format" else shape.decoder.plane).fn)
        function._unsafe_update_src(function.src + line)
        decoder = replace(shape.decoder, plane=function)
        change = {"load_scales": function} if owner == "format" else {"decoder_on": lambda _: decoder}
        return key_of(replace(shape, format=replace(shape.format, **change)))

    assert key_with("") == key_of(shape) != key_with("    pass\n")
