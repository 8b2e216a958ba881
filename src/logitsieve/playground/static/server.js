// Talking to the server.

export async function ask(route, body) {
  const request = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${route}`, request).catch(() => {
    throw new Error("The server does not answer. Is logitsieve play still running?");
  });
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  const error = new Error(answer.error ?? "The server failed: see its terminal.");
  throw Object.assign(error, { isAboutChain: response.status === 400 });
}

// Calls made while `task` runs become one more run, so a dragged slider never builds a queue.
export function latest(task) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted) {
        wanted = false;
        await task();
      }
    } finally {
      running = false;
    }
  };
}

export function afterPause(milliseconds, task) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(task, milliseconds);
  };
}

// Unlike `afterPause`, this runs even if the calls never stop.
export function atMostEvery(milliseconds, task) {
  let timer = null;
  return () => {
    timer ??= setTimeout(() => {
      timer = null;
      task();
    }, milliseconds);
  };
}
