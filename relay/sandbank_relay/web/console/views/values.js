// Values that the details fetch from the relay while they are open.
import { explain, Refusal } from "../data/relay.js";
import { h, redraw } from "../ui/dom.js";
import { isCut, pretty } from "../ui/format.js";
import { block, prose } from "../ui/parts.js";

const GONE = "The relay does not answer. If the run has ended, `sandbank console` opens it again.";

/** Gives a function that returns {value, problem}, and reads again when its argument changes. */
export function fetched(read) {
  const state = { value: undefined, problem: null };
  let wanted, isReading = false, asked = {};
  async function refresh() {
    [isReading, asked] = [true, wanted];
    try {
      [state.value, state.problem] = [await read(), null];
    } catch (error) {
      state.problem = h("p.faint", null, prose(error instanceof Refusal && error.reason !== "unauthorized" ? explain(error) : GONE));
    }
    isReading = false;
    redraw();
  }
  return (version) => {
    wanted = version;
    if (!isReading && asked !== wanted) refresh();
    return state;
  };
}

/** Shows the excerpt that the page has kept, until `read` gives the whole value. */
export function wholeValue(read) {
  const whole = fetched(async () => {
    const value = await read();
    return value === undefined ? null : pretty(value);
  });
  return (excerpt, version) => {
    const { value, problem } = whole(version);
    const isPartial = isCut(excerpt) && (value === null || (problem && !value));
    return [block(value ?? excerpt), isPartial && (problem ?? h("p.faint", null, "The relay no longer has the rest."))];
  };
}

/** The data of one event, unless the relay has trimmed it. */
export async function eventData(watch, seq) {
  const [event] = (await watch.call("events.read", { after: seq - 1, limit: 1 })).events;
  return event?.seq === seq ? event.data : undefined;
}
