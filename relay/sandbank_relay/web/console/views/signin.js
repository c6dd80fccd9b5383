import { focusIfNew, h, redraw } from "../ui/dom.js";
import { prose } from "../ui/parts.js";

export function signInScreen(signIn, problem, wanted) {
  async function submit(event) {
    event.preventDefault();
    const { token, session } = event.target.elements;
    problem = await signIn(token.value.trim(), session.value.trim());
    redraw();
  }

  const view = () =>
    h("main.signin", { key: view },
      h("form", { onsubmit: submit },
        h("h1", null, "Sign in"),
        h("p.faint", null, "The admin and viewer tokens open every session. A session token opens its own."),
        h("label", null, "Token", h("input", { name: "token", type: "password", required: true, autocomplete: "off", after: focusIfNew })),
        h("label", null, "Session (optional)", h("input", { name: "session", autocomplete: "off", after: (node, isNew) => isNew && (node.value = wanted ?? "") })),
        problem && h("p.problem", { role: "alert" }, problem),
        h("button.primary", null, "Sign in"),
        h("p.faint", null, prose("For a run, `sandbank console` prints an address that signs you in."))));
  return { view };
}
