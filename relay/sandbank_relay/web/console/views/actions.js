// Controls that call the relay. Each gives a function that draws it.
import { explain, Refusal } from "../data/relay.js";
import { h, redraw } from "../ui/dom.js";
import { pretty } from "../ui/format.js";

function attempt(perform) {
  const state = {
    isBusy: false,
    outcome: null,
    async run(...values) {
      if (state.isBusy) return false;
      [state.isBusy, state.outcome] = [true, null];
      try {
        await perform(...values);
        return true;
      } catch (error) {
        const doubt = error instanceof Refusal ? "" : " This may or may not have been done.";
        state.outcome = h("p.problem", { role: "alert" }, explain(error), doubt);
        return false;
      } finally {
        state.isBusy = false;
        redraw();
      }
    },
  };
  return state;
}

/** A button. With a `confirmation`, it takes a second press. */
export function action(label, confirmation, perform) {
  const state = attempt(perform);
  let isArmed = false;
  function onclick() {
    isArmed = Boolean(confirmation) && !isArmed;
    if (!isArmed) state.run();
  }
  return () => [
    h("button", { type: "button", class: isArmed ? "danger" : null, "aria-busy": state.isBusy, onclick, onblur: () => (isArmed = false) },
      isArmed ? confirmation : label),
    state.outcome,
  ];
}

/** A text field with its button. What was typed stays if the call fails. */
export function composer(label, placeholder, perform) {
  const state = attempt(perform);
  async function onsubmit(event) {
    event.preventDefault();
    const form = event.target;
    if (!(await state.run(form.elements.text.value))) return;
    form.reset();
    state.outcome = h("p.faint", null, "Sent.");
  }
  function onkeydown({ key, ctrlKey, metaKey, target }) {
    if (key === "Enter" && (ctrlKey || metaKey)) target.form.requestSubmit();
  }
  return (...beside) =>
    h("form.composer", { onsubmit },
      h("textarea", { name: "text", rows: 2, required: true, placeholder, "aria-label": label, onkeydown }),
      h("div.buttons", null, h("button.primary", { "aria-busy": state.isBusy }, label), beside),
      state.outcome);
}

/** Shows the excerpt that the page has kept, until `read` gives the whole value. */
export function wholeValue(excerpt, read) {
  let text = excerpt;
  read().then((value) => {
    if (value !== undefined) text = pretty(value);
    redraw();
  }, () => {}); // The excerpt stays, and the heading already says that the relay is away.
  return () => h("pre", { tabindex: 0 }, text);
}

/** The data of one event, unless the relay has trimmed it. */
export async function eventData(watch, seq) {
  const [event] = (await watch.call("events.read", { after: seq - 1, limit: 1 })).events;
  return event?.seq === seq ? event.data : undefined;
}
