"""The texts and chats that probes encode. Each text aims at something that tokenizers are known to differ on."""

import json
from typing import Any

Messages = list[dict[str, Any]]

TEXTS = (
    "The ferry left at dawn, and nobody on board knew the harbour would freeze.",
    "I'll say it's fine; THEY'RE sure we'VE won, but don't ask o'clock's owner.",
    'Wait . Really ?! "Yes," she said -- (twice)... x != y , a/b & c_d.',
    "In 2024, 1234567 parcels cost $3.14159 each: 12,000.50 or 1e-9, ½ of ٣٤٥.",
    "def total(rows):\n    if not rows:\n        return  1\n\n\n    return sum(r.cost for r in rows)\n",
    "for (int i = 0; i < n; ++i) {\r\n\tbuf[i] ^= 0xFF;\t// flip\r\n}\r\n",
    '{"userId": 42, "url": "https://example.com/a?b=c%20d", "tags": []}\n<ul><li>parseHTTPHeader</li></ul>',
    "Steps:\n\n1. Mix\n\n2. Bake  \n \n   three   spaces\u00a0and\u3000more   ",
    " one space first",
    "Über die Brücke fährt größtenteils niemand. Où est l'été ? ¿Mañana, señor? Zażółć gęślą.",
    "Đường về nhà rất đẹp. İstanbul'da ılık bir akşam.",
    "Вчера мы долго шли вдоль реки. Το πλοίο έφυγε νωρίς.",
    "今天下午三点，我们在图书馆门口见面。雨の日はカフェで本を読みます。",
    "내일 아침에 기차를 타고 갑니다. วันนี้อากาศดีมาก",
    "وصل القطار في الصباح الباكر. הרכבת הגיעה מוקדם. कल हम बाज़ार जाएँगे।",
    "Done ✅ 🦩🦩 👩🏽‍🚀 🇳🇴 ∑ x² → ∞ “ﬁne” Ｆｕｌｌ cafe\u0301",
)

SYSTEM, QUESTION, ANSWER, FOLLOW_UP = "Be brief.", "Hi", "Hello!", "写一首诗"


def chat(**contents: str) -> Messages:
    """One message for each keyword, which is its role with any digits after it left out."""
    return [{"role": role.rstrip("0123456789"), "content": content} for role, content in contents.items()]


ASKED = chat(user=QUESTION)
ANSWERED = chat(user=QUESTION, assistant=ANSWER)
FOLLOWED_UP = chat(user=QUESTION, assistant=ANSWER, user2=FOLLOW_UP)
INSTRUCTED = chat(system=SYSTEM, user=QUESTION)
CHATS = (ASKED, INSTRUCTED, FOLLOWED_UP)


def shown(messages: Messages) -> str:
    return ", ".join(f"{each['role']} {json.dumps(each['content'], ensure_ascii=False)}" for each in messages)
