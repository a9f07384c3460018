import pytest
from vocabularies import said, templated, user

from tokenseam import TokenseamError
from tokenseam.text.chat import limits, turns

DOUBLING = "{% set ns = namespace(v='x') %}{% for _ in range(60) %}{% set ns.v = STEP %}{% endfor %}{{ ns.v }}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__ }}",
        "{{ raise_exception.__globals__ }}",
        "{{ messages | attr('__class__') }}",
        "{{ '{0.__class__}'.format(messages) }}",
        "{{ messages.append(1) }}",
    ],
)
def test_internals_are_out_of_reach(tmp_path, source):
    with pytest.raises(TokenseamError, match="is unsafe"):
        templated(tmp_path, source).encode_chat(user("hi"))


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(99999) %}" + "x" * 100 + "{% endfor %}",
        "{% set kept %}{% for _ in range(99999) %}" + "x" * 100 + "{% endfor %}{% endset %}",
        *(DOUBLING.replace("STEP", step) for step in ("ns.v ~ ns.v", "ns.v + ns.v", "[ns.v, ns.v]")),
        "{% set a = [] %}{% for _ in range(99999) %}{% set b = [] %}{{ a.append(b) }}{{ b.append('x' * 999) }}"
        "{% endfor %}",
        "{% set a = [] %}{{ a.append(a) }}{{ a.append(a) }}",
        # A list that grows makes every value grow that holds it already.
        "{% set a = [] %}{% set b = [a] * 1000 %}{{ a.append('x' * 9999) }}",
        "{% set a, b = [], [] %}{% for _ in range(1000) %}{{ b.append(a) }}{% endfor %}{{ a.append('x' * 9999) }}",
        "{% set a, b = [], [] %}{% set c = [b] * 1000 %}{{ b.append(a) }}{{ a.append('x' * 9999) }}",
        DOUBLING.replace("STEP", "dict(a=ns.v, b=ns.v)"),
        DOUBLING.replace("'x'", "3").replace("STEP", "ns.v * ns.v"),
        *(
            "{% set long = 'x' * 100000 %}{{ " + expression + " }}"
            for expression in (
                "'x' * 10**12",
                "[0] * 10**12",
                "9 ** (9 ** 9)",
                "'x'.ljust(10**12)",
                "'x' | center(10**12)",
                "'a\nb' | indent(10**12)",
                "[[1]] | tojson(indent=10**12)",
                "'%999999999999s' % 'x'",
                "'%*s' | format(10**12, 'x')",
                "'{:999999999999}'.format(1)",
                "long.replace('x', long)",
                "long | replace('x', long)",
                "long.join(long)",
                "long | map('center', 900000) | list",
                "long | map('upper') | join(long)",
                "[1] | batch(10**12, 0) | list",
            )
        ),
    ],
    ids=lambda source: source[-50:],
)
def test_output_is_bounded(tmp_path, source):
    with pytest.raises(TokenseamError, match=r"was stopped, as it (wrote|computed|formats)"):
        templated(tmp_path, source).encode_chat(user("hi"))


@pytest.mark.parametrize(
    "source",
    [
        "{% set many = range(99999) %}{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_time_is_bounded(tmp_path, monkeypatch, source):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.1)
    monkeypatch.setattr(turns, "_SAMPLE_SECONDS", 0.1)
    with pytest.raises(TokenseamError, match=r"ran for more than 0\.1 seconds"):
        templated(tmp_path, source).encode_chat(user("hi"))


def test_a_template_may_change_a_list_of_its_own(tmp_path):
    source = "{% set a = [] %}{% for m in messages %}{% set _ = a.append(m.content) %}{% endfor %}{{ a.pop(0) }}{{ a }}"
    assert templated(tmp_path, source).render_chat(user("a") + user("b")) == "a['b']"


def test_the_bound_grows_with_the_chat(tmp_path):
    codec = templated(tmp_path, "{% for m in messages %}{{ m.content | trim | tojson }}{% endfor %}")
    assert len(codec.render_chat([said("user", "x" * 1000)] * 3000)) == 3_006_000
