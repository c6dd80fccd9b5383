// Controls that change the session. Each function here returns a function that draws the control.
// `perform` returns a sentence that says what happened, which the screen shows.
import { explain, newKey, Refusal } from "../data/relay.js";
import { h, redraw } from "../ui/dom.js";

/** What `perform` throws if the relay answered, but did not do all that was asked. */
export class Shortfall extends Error {}

function attempt(screen, perform) {
  const state = {
    isBusy: false,
    /** Stays the same until the relay answers, so that trying again never does a thing twice. */
    key: newKey(),
    async run(...values) {
      if (state.isBusy) return false;
      state.isBusy = true;
      try {
        screen.report(await perform(state.key, ...values));
        state.key = newKey();
        return true;
      } catch (error) {
        const doubt = error instanceof Refusal ? "" : " This may or may not have been done. It is safe to try again.";
        screen.report(error instanceof Shortfall ? error.message : explain(error) + doubt, { isProblem: true });
        return false;
      } finally {
        state.isBusy = false;
        redraw();
      }
    },
  };
  return state;
}

/** A button. A `confirmation` is a second button in another place, which no double click can reach. */
export function action(screen, label, confirmation, perform) {
  const state = attempt(screen, perform);
  let isArmed = false;
  function run({ detail: clicks }) {
    if (clicks > 1) return;
    isArmed = false;
    state.run();
  }
  return (look = "button") => [
    h(look, { type: "button", "aria-busy": state.isBusy, onclick: confirmation ? () => (isArmed = true) : run }, label),
    isArmed && h("div.confirmation", null,
      h("button.danger", { type: "button", onclick: run }, confirmation),
      h("button", { type: "button", onclick: () => (isArmed = false) }, "No")),
  ];
}

/** A text field with its button. Text is cleared from the field only after it has been sent. */
export function composer(screen, label, placeholder, perform) {
  const state = attempt(screen, perform);
  let tried;
  async function onsubmit(event) {
    event.preventDefault();
    const field = event.target.elements.text;
    const typed = field.value;
    if (state.isBusy) return;
    if (!typed.trim()) return screen.report("Nothing was sent: type some text first.", { isProblem: true });
    if (typed !== tried) [tried, state.key] = [typed, newKey()];
    if ((await state.run(typed)) && field.value.startsWith(typed)) field.setRangeText("", 0, typed.length);
  }
  function onkeydown({ key, ctrlKey, metaKey, target }) {
    if (key === "Enter" && (ctrlKey || metaKey)) target.form.requestSubmit();
  }
  return (...beside) =>
    h("form.composer", { onsubmit },
      h("textarea", { name: "text", rows: 2, required: true, placeholder, "aria-label": label, onkeydown }),
      h("div.buttons", null, h("button.primary", { "aria-busy": state.isBusy }, label), beside));
}
