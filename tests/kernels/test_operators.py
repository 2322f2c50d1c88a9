"""The ready-made kernels as PyTorch's operators."""

import math

import pytest

import numba_archtarget as nat
from numba_archtarget import kernels

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu(target="sm_90a", simulated=False)


def leaves(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]


def with_gradients(function, inputs, wide=False):
    if wide:
        inputs = [x.detach().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_() for x in inputs]
    result = function(*inputs)
    weights = torch.linspace(-9, 9, result.numel(), device="cuda").sin().to(torch.bfloat16).reshape(result.shape)
    return result, *torch.autograd.grad(result, inputs, weights.to(result.dtype))


def errors(function, reference, inputs):
    pairs = zip(with_gradients(function, inputs), with_gradients(reference, inputs, wide=True), strict=True)
    return [float((x.detach() - exact.detach()).norm() / exact.detach().norm()) for x, exact in pairs]


def grouped_reference(a, b, ends=(70, 70, 333, 400)):
    parts = (a[start:end] @ matrix for start, end, matrix in zip((0, *ends), ends, b, strict=False))
    return torch.cat([*parts, a.new_zeros(len(a) - ends[-1], b.shape[2])])


def ends():
    return torch.tensor([70, 20, 333, 400], dtype=torch.int32, device="cuda")  # the second counts as the first


@nat.jit(device=True, default_bits=32)
def tilted(score, batch, head, query, key, slopes, factor):
    return score + factor * slopes[head] * (key - query)


@nat.jit(device=True)
def near(batch, head, query, key, reach):
    return abs(query - key) < reach


def bent(q, k, v, slopes):
    return kernels.attention(q, k, v, True, score_mod=tilted, score_args=(slopes, 0.5), mask_mod=near, mask_args=(90,))


def bent_reference(q, k, v, slopes):
    distance = torch.arange(k.shape[2], device="cuda") - torch.arange(q.shape[2], device="cuda")[:, None]
    bias = (0.5 * slopes[:, None, None] * distance).masked_fill((distance > 0) | (distance <= -90), -math.inf)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [[(3, 50, 40), (40, 33)], [(2, 1, 9, 16), (3, 16, 8)], [(24,), (2, 24, 8)], [(9, 24), (24,)], [(8,), (8,)]],
)
def test_the_gradients_of_matmul(shapes, dtype):
    assert max(errors(kernels.matmul, torch.matmul, leaves(*shapes, dtype=dtype))) < 2 * torch.finfo(dtype).eps


def test_a_scaled_matmul_of_weights_stored_by_columns_has_second_derivatives():
    def layer(x, weight):
        return kernels.matmul(x, weight.T, scale_a=0.5)

    inputs = leaves((4, 6), (2, 6), dtype=torch.float64)
    assert torch.autograd.gradcheck(layer, inputs) and torch.autograd.gradgradcheck(layer, inputs)
    assert with_gradients(layer, inputs)[2].is_contiguous()


@pytest.mark.parametrize("by_columns", [False, True])
def test_the_gradients_of_grouped_matmul(by_columns):
    a, b = leaves((450, 136), (4, 264, 136) if by_columns else (4, 136, 264))
    inputs = a, b.mT if by_columns else b
    assert max(errors(lambda a, b: kernels.grouped_matmul(a, b, ends()), grouped_reference, inputs)) < 4e-3


def test_the_gradient_of_transpose():
    assert errors(kernels.transpose, lambda x: x.mT, leaves((3, 37, 50))) == [0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("size", "causal"), [(64, False), (128, True), (256, True), (36, False)])
def test_attention_is_as_accurate_as_pytorchs(size, causal, dtype):
    def theirs(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    inputs = [x.transpose(1, 2) for x in leaves((2, 1500, 8, size), *[(2, 1500, 2, size)] * 2, dtype=dtype)]
    ours = errors(lambda q, k, v: kernels.attention(q, k, v, causal), theirs, inputs)
    assert all(x < 2 * limit for x, limit in zip(ours, errors(theirs, theirs, inputs), strict=True))


def test_gradients_flow_through_the_log_sum_exp_and_from_a_sum():
    q, k, v = leaves(*[(1, 2, 100, 64)] * 3)
    out, lse = kernels.attention(q, k, v, return_lse=True)
    (out.sum() + lse.sum()).backward()
    wide = [x.detach().double().requires_grad_() for x in (q, k, v)]
    scores = wide[0] @ wide[1].mT / 8
    ((scores.softmax(3) @ wide[2]).sum() + scores.logsumexp(3).sum()).backward()
    assert all(
        (x.grad - exact.grad).norm() < 1e-2 * exact.grad.norm() for x, exact in zip((q, k, v), wide, strict=True)
    )


def test_the_operators_pass_opcheck():
    from numba_archtarget.kernels import operators

    torch.library.opcheck(operators.matmul, (*leaves((3, 50, 40), (40, 33)), 0.5, torch.bfloat16, None, False))
    torch.library.opcheck(operators.transpose, leaves((3, 37, 56)))
    torch.library.opcheck(operators.grouped_matmul, (*leaves((450, 136), (4, 136, 264)), ends()))
    options = *[None] * 5, [], [], ",", [0, 0, 0], True, None, 50, -1, "end", 30.0, True
    torch.library.opcheck(operators.attention, (*leaves((2, 4, 90, 64), *[(2, 2, 150, 64)] * 2), *options))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_one_compiled_graph_takes_all_lengths_and_gives_the_same_bits(mode):
    slopes, offsets = torch.tensor([0.1, 0.2], device="cuda"), ends()

    def model(x, weight, experts):
        q, k, v = kernels.matmul(x, weight.T).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        mixed = bent(q, k, v, slopes).transpose(1, 2).reshape(-1, 128)
        return kernels.transpose(kernels.grouped_matmul(mixed, experts, offsets))

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, mode=mode)
    for number, length in enumerate((200, 200, 200, 264)):
        inputs = leaves((3, length, 40), (384, 40), (4, 128, 24))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            results = [x.clone() for x in with_gradients(compiled, inputs)]
        assert all(map(torch.equal, results, with_gradients(model, inputs)))


def test_functions_with_arrays_and_numbers_have_gradients():
    slopes, inputs = torch.tensor([0.125, 0.25], device="cuda"), leaves((2, 2, 300, 64), *[(2, 1, 300, 64)] * 2)
    assert max(errors(lambda *x: bent(*x, slopes), lambda *x: bent_reference(*x, slopes), inputs)) < 1e-2


def test_a_block_mask_gives_the_same_bits_as_its_function_also_when_compiled():
    inputs = leaves((2, 2, 300, 128), *[(2, 1, 300, 128)] * 2)
    made = kernels.block_mask(near, *inputs[:2], (90,))

    def masked(q, k, v):
        return kernels.attention(q, k, v, block_mask=made)

    expected = with_gradients(lambda *x: kernels.attention(*x, mask_mod=near, mask_args=(90,)), inputs)
    for function in (masked, torch.compile(masked, fullgraph=True)):
        assert all(map(torch.equal, with_gradients(function, inputs), expected))
    with pytest.raises(kernels.OperandError, match="was made for 300 queries"):
        masked(inputs[0][:, :, 1:], *inputs[1:])


def test_autocast_casts_the_operands_and_their_gradients_back():
    a, b = leaves((64, 64), (64, 64), dtype=torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        product = kernels.matmul(a, b)
        assert product.dtype == kernels.attention(*[a.detach()[None, None]] * 3).dtype == torch.bfloat16
    product.sum().backward()
    torch.testing.assert_close(a.grad, b.detach().sum(1).expand(64, 64), atol=0.2, rtol=0.02)


def test_fake_and_meta_tensors_give_shapes():
    assert kernels.matmul(torch.empty(5, 3, 8, device="meta"), torch.empty(8, device="meta")).shape == (5, 3)
    with torch._subclasses.FakeTensorMode():
        q = torch.empty(100, 4, 64, dtype=torch.float16, device="cuda")
        offsets = torch.empty(3, dtype=torch.int32, device="cuda")
        assert [x.shape for x in kernels.attention(q, q, q, query_offsets=offsets, return_lse=True)] == [
            q.shape,
            (4, 100),
        ]


@nat.jit(device=True)
def doubled(x, row, column):
    return x + x


def test_the_user_is_told_where_there_is_no_gradient():
    (a, q), slopes = leaves((64, 64), (1, 2, 64, 64)), torch.ones(2, device="cuda", requires_grad=True)
    with pytest.warns(RuntimeWarning, match="matmul gives no gradient with `out`") as warned:
        kernels.matmul(a, a, torch.empty_like(a, requires_grad=False))
    assert warned[0].filename == __file__
    results = {
        "no gradient with `epilogue`": kernels.matmul(a, a, epilogue=doubled),
        "no gradient with `scale_a`": kernels.matmul(a.detach(), a.detach(), scale_a=slopes[:1]),
        "no gradient for `score_args`": bent(q, q, q, slopes),
        "no gradient through a cache": kernels.attention(q, q, q, key_lengths=ends()[:1]),
    }
    for words, result in results.items():
        with pytest.raises(kernels.OperandError, match=words):
            result.sum().backward()
