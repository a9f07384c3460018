from tokenseam.server.playground.routes import MAX_BAN_CHARACTERS


def read_bans(served, text):
    return served.http.post("/playground/bans", json={"text": text})


def test_bans_are_read_as_a_word_file_is(random_server):
    assert read_bans(random_server, '"Paris"; hot dog').json() == {"entries": ["Paris", "hot dog"], "warnings": []}
    assert "Banned words, line 2" in read_bans(random_server, "cat\ndog, owl").json()["error"]["message"]


def test_a_list_past_the_limit_is_refused(random_server):
    reply = read_bans(random_server, "a" * (MAX_BAN_CHARACTERS + 1))
    assert reply.status_code == 400
    assert f"at most {MAX_BAN_CHARACTERS} characters" in reply.json()["error"]["message"]
