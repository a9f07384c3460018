// Text from the user or the model reaches the page only through `append` and `textContent`, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/** Makes a change, and then scrolls down to `end()` unless the reader had scrolled back from it. */
export function following(scroller, end, change) {
  const wasAtEnd = scroller.scrollTop > end() - 40;
  change();
  if (wasAtEnd && scroller.scrollTop < end()) scroller.scrollTop = end();
}

export const bottomOf = (scroller) => scroller.scrollHeight - scroller.clientHeight;
