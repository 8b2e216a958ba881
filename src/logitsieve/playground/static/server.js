// Talking to the server.

// Fires "lost" when the server is down, or has not got the model that the page means.
export const connection = new EventTarget();

// An error `isOutage` if trying again later could help, and may name the `stage` at fault.
export async function ask(route, body) {
  const request = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${route}`, request).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (response?.ok && answer) return answer;
  const isDown = !response || response.ok; // It can also stop in the middle of an answer.
  const isOutage = isDown || response.status === 503;
  if (isOutage && body) connection.dispatchEvent(new Event("lost"));
  const message = isDown
    ? "The server does not answer. Is logitsieve play still running?"
    : answer?.error ?? "The server failed: see its terminal.";
  const isAboutChain = response?.status === 400;
  throw Object.assign(new Error(message), { isOutage, isAboutChain, stage: answer?.stage });
}

// Asks for the server's status for as long as the page is open. `isNew` says that something has
// changed or failed since the last time, so that all should be asked again.
export function watchServer(onStatus) {
  let last = null;
  let timer;
  const check = latest(async () => {
    clearTimeout(timer);
    const status = await ask("status").catch(({ message }) => ({ state: "down", message }));
    const now = `${status.run} ${status.state}`;
    const isNew = now !== last;
    last = now;
    await onStatus(status, isNew);
    timer = setTimeout(check, status.state === "ready" ? 1000 : 300);
  });
  connection.addEventListener("lost", atMostEvery(300, () => {
    if (last?.endsWith("ready")) last = null;
    check();
  }));
  check();
}

// Calls made while `task` runs become one more run, so a dragged slider never builds a queue.
// Each call's promise resolves when no run is left.
export function latest(task) {
  let running = null;
  let wanted = false;
  const runAll = async () => {
    try {
      await null; // So that `running` is set before a task can call again.
      while (wanted) {
        wanted = false;
        await task();
      }
    } finally {
      running = null;
    }
  };
  return () => {
    wanted = true;
    return (running ??= runAll());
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
