// Reads a list of FHIR resources, and prints each one's errors against R4's StructureDefinitions.
import { indexStructureDefinitionBundle, validateResource } from "@medplum/core";
import { readJson } from "@medplum/definitions";
import { json } from "node:stream/consumers";

indexStructureDefinitionBundle(readJson("fhir/r4/profiles-types.json"));
indexStructureDefinitionBundle(readJson("fhir/r4/profiles-resources.json"));

function issues(resource) {
  try {
    return validateResource(resource);
  } catch (error) {
    if (!error.outcome) throw error;
    return error.outcome.issue;
  }
}

const resources = await json(process.stdin);
console.log(JSON.stringify(resources.map((r) => issues(r).map((i) => `${i.expression}: ${i.details.text}`))));
