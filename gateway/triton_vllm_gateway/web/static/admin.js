// What an admin key manages.

import * as adapters from "./adapters.js";
import * as aliases from "./aliases.js";
import { h } from "./dom.js";
import * as keys from "./keys.js";
import * as models from "./models.js";

const PARTS = Object.entries({ Keys: keys, Aliases: aliases, Adapters: adapters });

export const refresh = () =>
  Promise.all([keys, aliases, adapters, models].map((each) => each.refresh()));

export const view = () =>
  PARTS.map(([title, part]) => h("section", { ariaLabel: title }, h("h2", {}, title), part.view()));
