"""An application written with other people's clients: `use_stock_clients.py URL JSON`.

It runs in an environment of its own, and writes what it was told to `answers.json`.
"""

import json
import sys
from pathlib import Path

import anthropic
import cohere
import openai
from langchain_classic.retrievers import ContextualCompressionRetriever
from langchain_cohere import CohereRerank
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

URL, KEY = sys.argv[1], "unused"


def by_openai(question, audio, tokens, **_):
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY)
    messages = [{"role": "user", "content": question}]
    chat = client.chat.completions.create(
        model="chat", messages=messages, temperature=0, max_tokens=tokens
    )
    return {
        "text": chat.choices[0].message.content,
        "vector": client.embeddings.create(model="embed", input=question).data[0].embedding,
        "transcript": client.audio.transcriptions.create(model="speech", file=Path(audio)).text,
    }


def by_anthropic(question, tokens, **_):
    messages = anthropic.Anthropic(base_url=URL, api_key=KEY).messages
    request = {"model": "chat", "messages": [{"role": "user", "content": question}]}
    reply = messages.create(**request, max_tokens=tokens, extra_body={"temperature": 0})
    return {"text": reply.content[0].text, "count": messages.count_tokens(**request).input_tokens}


def by_cohere(question, documents, **_):
    def scores(client):
        results = client.rerank(model="rerank", query=question, documents=documents).results
        return [each.relevance_score for each in sorted(results, key=lambda each: each.index)]

    return [scores(kind(api_key=KEY, base_url=URL)) for kind in (cohere.Client, cohere.ClientV2)]


def by_langchain(question, documents, template, tokens, **_):
    served = {"base_url": f"{URL}/v1", "api_key": KEY}
    # Or it sends the token ids of OpenAI's own tokenizer.
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **served)
    retriever = ContextualCompressionRetriever(
        base_retriever=InMemoryVectorStore.from_texts(documents, embeddings).as_retriever(),
        base_compressor=CohereRerank(model="rerank", top_n=1, base_url=URL, cohere_api_key=KEY),
    )
    chain = (
        {
            "found": retriever | (lambda best: best[0].page_content),
            "question": RunnablePassthrough(),
        }
        | ChatPromptTemplate.from_template(template)
        | ChatOpenAI(model="chat", temperature=0, max_tokens=tokens, **served)
        | StrOutputParser()
    )
    return "".join(chain.stream(question))


if __name__ == "__main__":
    clients, given = (by_openai, by_anthropic, by_cohere, by_langchain), json.loads(sys.argv[2])
    answers = {each.__name__.removeprefix("by_"): each(**given) for each in clients}
    Path("answers.json").write_text(json.dumps(answers))
